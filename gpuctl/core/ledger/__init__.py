"""Which pod holds what, as objects and as arrays."""
