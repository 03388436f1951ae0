"""Every form of alltoall, against NumPy."""

import numpy as np
import torch
from harness import reference
from harness.ranks import on

import hvd_tf.torch as hvd
from test_torch.test_ops.tensors import LAYOUTS, check, everyones, mine


@on(*LAYOUTS)
def test_every_form_and_dtype():
    size, rank = hvd.size(), hvd.rank()
    for dtype in reference.DTYPES:
        arrays = everyones((3 * size + 1, 2), dtype)
        even = [array[:-1] for array in arrays]
        check(hvd.alltoall(mine(even)), np.concatenate([np.split(x, size)[rank] for x in even]))
        splits, first = list(range(size)), sum(range(rank))
        for rows, counts in [
            hvd.alltoall(mine(arrays), splits),
            hvd.synchronize(hvd.alltoall_async(mine(arrays), torch.tensor(splits).int())),
        ]:
            check(rows, np.concatenate([array[first : first + rank] for array in arrays]))
            check(counts, np.full(size, rank, np.int32))
