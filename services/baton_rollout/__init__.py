"""One replica: an engine, a store of weights, and the HTTP and gRPC listeners."""
