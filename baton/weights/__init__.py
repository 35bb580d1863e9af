"""Transfers model weights from a trainer to the rollout replicas, bit for bit."""
