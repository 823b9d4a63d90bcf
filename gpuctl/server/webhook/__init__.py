"""The mutating admission webhook for pods."""
