"""What balancers and replicas share: resumable generate requests, and the HTTP and gRPC servers that take them."""
