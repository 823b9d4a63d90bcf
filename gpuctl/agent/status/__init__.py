"""What the agent publishes: the GpuNode, GpuPods and metrics."""
