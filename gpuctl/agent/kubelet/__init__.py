"""The kubelet's interfaces: its gRPC sockets, its pod list and its device checkpoint."""
