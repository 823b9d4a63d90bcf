"""The cards themselves: NVML, or an emulation of it."""
