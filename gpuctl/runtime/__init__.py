"""What the long-running programs share: life cycle, probes, metrics and TLS."""
