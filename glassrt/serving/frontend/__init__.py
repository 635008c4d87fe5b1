"""What clients talk to: HTTP and gRPC, in front of either kind of replica."""
