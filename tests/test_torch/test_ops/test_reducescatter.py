"""Every form of reducescatter, against NumPy."""

import numpy as np
from harness import reference
from harness.ranks import on

import hvd_tf.torch as hvd
from test_torch.test_ops.tensors import LAYOUTS, check, everyones, mine


@on(*LAYOUTS)
def test_every_form_and_dtype():
    size, rank = hvd.size(), hvd.rank()
    for dtype in reference.DTYPES:
        arrays = everyones((3 * size + 1, 2), dtype)
        if dtype != "bool":
            x, sums = mine(arrays), dict(op=hvd.Sum)
            for result in [
                hvd.reducescatter(x, **sums),
                hvd.synchronize(hvd.reducescatter_async(x, **sums)),
                *hvd.grouped_reducescatter([x, x], **sums),
                *hvd.synchronize(hvd.grouped_reducescatter_async([x], **sums)),
            ]:
                check(result, np.array_split(reference.reduced(arrays, hvd.Sum), size)[rank])
