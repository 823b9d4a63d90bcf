"""What `serve` answers over TLS: the admission webhook and the usage API."""
