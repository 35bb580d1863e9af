"""The commands, and what they do once their arguments are read."""
