"""Rank and size as ops."""

from harness.ranks import EVERYWHERE, on

import hvd_tf as hvd


@on(*EVERYWHERE)
def test_rank_and_size_as_ops():
    ops = [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()]
    assert [op.numpy() for op in ops] == [
        hvd.rank(),
        hvd.size(),
        hvd.local_rank(),
        hvd.local_size(),
    ]
