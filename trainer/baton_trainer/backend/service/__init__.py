"""The training backend as a gRPC service, and the client with which a run uses an already running trainer."""
