"""How a snapshot's bytes reach a node: in shared memory, or by broadcast. Plain gRPC needs no module here."""
