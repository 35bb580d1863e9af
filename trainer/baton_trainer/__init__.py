"""Training: FSDP ranks behind a service, and the loop that feeds them from the rollout fleet."""
