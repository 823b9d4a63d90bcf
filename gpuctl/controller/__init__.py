"""The lifecycle controller: readiness, clean-up, and ending the pods that agents report."""
