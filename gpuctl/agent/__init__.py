"""The node agent: it publishes a node's cards and hands each container the ones in its record."""
