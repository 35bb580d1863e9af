"""Environments: what turns a task into scored trajectories. Start reading at `policy`, then `runner`."""
