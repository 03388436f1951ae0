"""Each rank's inputs, and the comparison with NumPy."""

import numpy as np
import torch
from harness import reference
from harness.arrays import BFLOAT16

import hvd_tf.torch as hvd

LAYOUTS = (1, 3, "2+1")


def to_tensor(array):
    if array.dtype == BFLOAT16:
        return torch.tensor(reference.widened(array)).bfloat16()
    return torch.tensor(array)


def to_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return reference.narrowed(tensor.float().numpy(), "bfloat16")
    return tensor.numpy()


def everyones(shape, dtype):
    return [reference.values(0, rank, shape, dtype) for rank in range(hvd.size())]


def mine(arrays):
    """Not contiguous on odd ranks."""
    tensor = to_tensor(arrays[hvd.rank()])
    return tensor.t().contiguous().t() if hvd.rank() % 2 else tensor


def check(tensor, expected, is_quotient=False):
    reference.assert_matches(to_array(tensor), np.asarray(expected), is_quotient)
