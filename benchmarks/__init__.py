"""`make bench`: each figure is a ratio to a peer or a baseline, measured in the same run."""
