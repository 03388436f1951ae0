"""Every form of allgather, against NumPy."""

import numpy as np
from harness import reference
from harness.ranks import on

import hvd_tf.torch as hvd
from test_torch.test_ops.tensors import LAYOUTS, check, everyones, mine


@on(*LAYOUTS)
def test_every_form_and_dtype():
    size = hvd.size()
    for dtype in reference.DTYPES:
        arrays = everyones((3 * size + 1, 2), dtype)
        ragged = [array[:each] for each, array in enumerate(arrays)]
        results = [hvd.allgather(mine(ragged)), hvd.synchronize(hvd.allgather_async(mine(ragged)))]
        results += hvd.grouped_allgather([mine(ragged)] * 2)
        results += hvd.synchronize(hvd.grouped_allgather_async([mine(ragged)]))
        for result in results:
            check(result, np.concatenate(ragged))
