"""What a run would do before it starts: which GPUs its replicas and trainer get, and whether they fit."""
