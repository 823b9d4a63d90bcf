"""Changes that an operator makes to a running cluster: cordon, drain, adopt and release."""
