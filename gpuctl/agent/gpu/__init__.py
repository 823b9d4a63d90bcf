"""The cards themselves: NVML or the emulator, inventory and health."""
