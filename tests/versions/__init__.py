"""`scripts/test versions`: a short check of each release of TensorFlow and PyTorch."""
