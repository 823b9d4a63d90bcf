"""The one way from a file to text, and the one YAML reader. Any layer may use them."""
