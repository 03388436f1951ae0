"""The collectives on PyTorch tensors, one file each, and what starts them."""
