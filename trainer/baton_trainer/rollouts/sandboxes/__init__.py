"""Sandboxes, in which a model's code runs. Start reading at `base`, then `bubblewrap`."""
