"""The mathematics of a step, as pure functions of typed inputs."""
