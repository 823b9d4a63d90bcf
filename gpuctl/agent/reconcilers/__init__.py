"""The loops that keep each thing on the node current. Each works from present state alone."""
