"""What a machine has, and the checks that it can run what is asked of it, made before anything starts."""
