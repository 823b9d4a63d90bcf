"""The default policy, which keeps room for the pods that are likely to come."""
