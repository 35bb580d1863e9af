"""How a snapshot's bytes reach a node: in shared memory, or by broadcast. `grpc` needs only the `Put` call."""
