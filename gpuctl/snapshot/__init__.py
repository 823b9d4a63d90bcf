"""A dump or a live cluster becomes a ledger."""
