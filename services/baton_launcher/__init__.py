"""Implements the `baton` command, which deploys the other services and is their only importer."""
