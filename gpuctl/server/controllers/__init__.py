"""The loops of `serve` that keep objects as the state says they should be."""
