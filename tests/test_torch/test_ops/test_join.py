"""Ranks that run out of data."""

import time

import pytest
import torch
from harness.ranks import on

import hvd_tf.torch as hvd


@on(3, "2+1")
def test_join():
    for _ in range(2):
        for step in range(hvd.rank()):
            assert hvd.allreduce(torch.tensor(3.0)) == 2 - step
        if hvd.rank() == 2:
            with pytest.raises(hvd.HorovodInternalError, match="has called join"):
                hvd.allgather(torch.ones(1))
            time.sleep(0.3)
        assert hvd.join() == 2
