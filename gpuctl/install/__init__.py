"""Putting gpuctl on a cluster, and taking cards and nodes into and out of its service."""
