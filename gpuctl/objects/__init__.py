"""Kubernetes objects to and from core values."""
