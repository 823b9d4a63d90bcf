"""Serving certificates: making, sharing, renewing and reloading them."""
