"""What `serve` does between kube-scheduler's calls."""
