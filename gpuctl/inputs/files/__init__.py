"""From bytes to documents and tables."""
