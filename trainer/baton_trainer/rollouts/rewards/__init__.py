"""Reward functions run in worker processes, so that a crash loses a score and not the run."""
