"""Starting a run's services, keeping them up, and ending them. Start reading at `stack`."""
