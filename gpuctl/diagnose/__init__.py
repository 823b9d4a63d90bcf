"""`status`, `explain` and `audit`: questions about a cluster, live or dumped."""
