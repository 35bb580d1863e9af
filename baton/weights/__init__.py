"""The checkpoint engine: how a snapshot gets from a trainer to the replicas, bit for bit."""
