"""The objects that put gpuctl on a cluster."""
