"""Ray: pools of places, and groups of workers on them."""
