"""The aggregated API behind `kubectl get gpus`."""
