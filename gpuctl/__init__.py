"""Share NVIDIA GPUs on Kubernetes."""
