"""Choosing a pod's cards, or saying why none fit."""
