"""Reward functions, run in worker processes so that a bad one costs a case and not the run."""
