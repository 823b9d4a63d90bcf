"""From files, or from one look at a cluster, to the scheduler's state."""
