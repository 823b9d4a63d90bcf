"""`gpuctl serve`: the scheduler extender."""
