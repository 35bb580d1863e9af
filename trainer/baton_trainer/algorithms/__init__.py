"""The mathematics of a step: advantages, losses and KL as pure functions, and the method that is made of them."""
