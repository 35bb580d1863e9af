"""The `baton` command line: its commands' arguments and implementations."""
