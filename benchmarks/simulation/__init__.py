"""A simulation of whole runs on 8 H100s with Qwen3-8B. No GPU is used, and no time in it was measured.

The loop, its buffer and method, the packing of samples, and the balancer with its queue and routing are the real ones,
in one process on a virtual clock. Replicas and ranks only take the time that `planning.costs` estimates.
"""
