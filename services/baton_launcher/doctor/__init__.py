"""`baton doctor`: the checks of a machine, and a small trial run on it."""
