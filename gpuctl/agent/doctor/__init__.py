"""`gpuctl doctor`: whether this host can serve GPU pods, and what to do if not."""
