"""From a trainer's tensors to a snapshot in host memory."""
