"""Broadcasting and gathering Python objects."""

import pickle
import threading

import numpy as np
import pytest
from harness.graphs import (
    SEVERAL,
    session,
)
from harness.ranks import on

import hvd_tf as hvd


@on(1, *SEVERAL)
def test_objects():
    root = hvd.size() - 1
    mine = {"f": lambda x: x + root, "big": np.arange(300_000)} if hvd.rank() == root else None
    with session() as s:
        s.graph.finalize()
        got = hvd.broadcast_object(mine, root, session=s)
    assert got["f"](1) == 1 + root and got["big"][-1] == 299_999
    assert (got is mine) == (hvd.rank() == root)
    assert hvd.broadcast_object_fn(0)(hvd.rank()) == 0
    assert hvd.allgather_object("é" * hvd.rank()) == ["é" * r for r in range(hvd.size())]


@on(2)
def test_objects_that_go_wrong_fail_on_every_rank():
    with pytest.raises(pickle.PicklingError, match="rank 1 cannot pickle it"):
        hvd.allgather_object(threading.Lock() if hvd.rank() else 0)
    with pytest.raises(
        hvd.HorovodInternalError, match="'root_rank 0' but rank 1 has 'root_rank 1'"
    ):
        hvd.broadcast_object(0, hvd.rank())
