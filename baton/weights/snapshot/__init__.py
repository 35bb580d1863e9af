"""A snapshot's bytes: where each tensor lies, the memory that holds them, buckets and deltas."""
