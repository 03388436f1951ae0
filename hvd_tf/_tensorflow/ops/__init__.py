"""The collectives as TensorFlow ops, one file each, and what builds them."""
