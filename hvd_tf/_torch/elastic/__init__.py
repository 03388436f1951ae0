"""What an elastic PyTorch job keeps across resets."""
