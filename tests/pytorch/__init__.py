"""The tests of the `torch` leg: PyTorch, Ray and Lightning, with no TensorFlow."""
