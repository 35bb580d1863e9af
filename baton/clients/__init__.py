"""Clients of the balancer, the trainer and the coordinator."""
