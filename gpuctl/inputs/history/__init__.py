"""A cluster over time, from Prometheus or from a folder of dumps. `model` has what both give."""
