"""What the cycle tries for a workload: fit, repair, reclaim, preempt, grow, move and keep."""
