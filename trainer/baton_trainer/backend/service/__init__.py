"""The backend behind gRPC, and the client with which a run uses the trainer of a running fleet."""
