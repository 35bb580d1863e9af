"""From files to tasks, and the order in which a run takes them."""
