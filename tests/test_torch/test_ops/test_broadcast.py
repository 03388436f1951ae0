"""Every form of broadcast, against NumPy."""

from harness import reference
from harness.ranks import on

import hvd_tf.torch as hvd
from test_torch.test_ops.tensors import LAYOUTS, check, everyones, mine


@on(*LAYOUTS)
def test_every_form_and_dtype():
    size = hvd.size()
    for dtype in reference.DTYPES:
        arrays = everyones((3 * size + 1, 2), dtype)
        check(hvd.broadcast(mine(arrays), size - 1), arrays[-1])
        check(hvd.synchronize(hvd.broadcast_async(mine(arrays), 0)), arrays[0])
        for in_place in (hvd.broadcast_, lambda *a: hvd.synchronize(hvd.broadcast_async_(*a))):
            tensor = mine(arrays)
            assert in_place(tensor, 0) is tensor
            check(tensor, arrays[0])
