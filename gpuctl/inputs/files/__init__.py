"""From text to Kubernetes objects and to tables."""
