"""Helper models: other models, such as a reward model, that environments call."""
