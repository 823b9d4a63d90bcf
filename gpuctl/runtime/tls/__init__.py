"""Serving certificates: making, loading and renewing them."""
