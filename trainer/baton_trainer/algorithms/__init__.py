"""Advantages, losses and KL estimates as pure functions, and the RL, SFT and distillation methods that use them."""
