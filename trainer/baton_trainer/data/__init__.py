"""Reading datasets as tasks, and the order in which a run takes them."""
