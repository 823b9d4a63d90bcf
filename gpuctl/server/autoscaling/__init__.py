"""Telling an autoscaler which nodes to add and which to keep."""
