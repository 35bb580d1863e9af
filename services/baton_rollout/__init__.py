"""One replica: an engine, a store of snapshots, and the HTTP and gRPC listeners."""
