"""Checks of the machine, both those that run before every launch and those that `baton doctor` runs."""
