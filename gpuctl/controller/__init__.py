"""The lifecycle controller: readiness, clean-up, and failing pods that can never run."""
