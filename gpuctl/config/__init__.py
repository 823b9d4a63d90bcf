"""Settings: flags, then `GPUCTL_*` variables, then a file, then defaults."""
