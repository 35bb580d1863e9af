"""Checks of a machine: those before every start, and those of `baton doctor`."""
