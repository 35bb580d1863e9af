"""Training: a loop (`train`) over rollouts, algorithms, a backend of FSDP ranks, and the records of a run."""
