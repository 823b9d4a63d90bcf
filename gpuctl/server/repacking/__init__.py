"""Moving pods: on an order of `gpuctl repack --apply`, or under `consolidate`."""
