"""The rollout service, which runs one replica: an engine, its weights, and HTTP and gRPC servers."""
