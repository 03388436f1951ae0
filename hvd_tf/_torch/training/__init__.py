"""The optimizer, and the state of a model."""
