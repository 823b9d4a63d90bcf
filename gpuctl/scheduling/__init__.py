"""The one scheduler: cluster state, and pure functions from it to plans. No I/O and no clock."""
