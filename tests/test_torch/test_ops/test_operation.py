"""What all collectives share: handles, errors and process sets."""

import importlib.util
import time

import numpy as np
import pytest
import torch
from harness.ranks import on

import hvd_tf.torch as hvd


def test_tensorflow_is_absent():
    assert importlib.util.find_spec("tensorflow") is None


@on(3, "2+1")
def test_handles_in_any_order():
    order = np.random.default_rng(hvd.rank()).permutation(50).tolist()
    handles = {i: hvd.allreduce_async(torch.tensor(i), name=f"n{i}", op=hvd.Sum) for i in order}
    hvd.barrier()
    for i, handle in handles.items():
        while not hvd.poll(handle):
            time.sleep(0.001)
        assert hvd.synchronize(handle) == 3 * i
        assert hvd.synchronize(handle) is None
        with pytest.raises(ValueError, match="unknown"):
            hvd.poll(handle)


@on(3)
def test_errors_leave_the_job_usable():
    x = torch.ones(3)
    for error, words, call in [
        (hvd.HorovodInternalError, r"shape \[1\]", lambda: hvd.allreduce(x[: hvd.rank() + 1])),
        (hvd.HorovodInternalError, "root_rank", lambda: hvd.broadcast(x, hvd.rank())),
        (hvd.HorovodInternalError, "scalar", lambda: hvd.allgather(x[0])),
        (hvd.HorovodInternalError, "not Max", lambda: hvd.reducescatter(x, op=hvd.Max)),
        (ValueError, "root_rank is 7", lambda: hvd.broadcast_async(x, 7)),
        (ValueError, "not both", lambda: hvd.allreduce(x, True, op=hvd.Sum)),
        (ValueError, "adds up to 6", lambda: hvd.alltoall_async(x, [2, 2, 2])),
        (ValueError, "do not divide", lambda: hvd.alltoall(x[:2])),
        (ValueError, "float8", lambda: hvd.allreduce(x.to(torch.float8_e5m2))),
        (ValueError, "Expected a tensor, not 3", lambda: hvd.allreduce(3)),
    ]:
        with pytest.raises(error, match=words):
            call()
        assert hvd.allreduce(x, name="after", op=hvd.Sum)[0] == 3
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(x, name="twice")
        with pytest.raises(ValueError, match="still pending"):
            hvd.allreduce_async(x, name="twice")
    hvd.barrier()
    hvd.synchronize(handle if hvd.rank() == 0 else hvd.allreduce_async(x, name="twice"))


@on(3, "2+1")
def test_process_sets_and_objects():
    ends = hvd.add_process_set([0, 2])
    x = torch.tensor([hvd.rank() + 1.0])
    if ends.included():
        assert hvd.allreduce(x, process_set=ends) == 2
        assert hvd.broadcast(x, 2, process_set=ends) == 3
        assert hvd.allgather(x, process_set=ends).tolist() == [1, 3]
        hvd.barrier(ends)
    else:
        with pytest.raises(ValueError, match="does not hold rank 1"):
            hvd.allreduce(x, process_set=ends)
    assert hvd.allreduce(x, op=hvd.Sum) == 6  # unnamed calls still pair up
    assert hvd.remove_process_set(ends)
    assert hvd.broadcast_object({"f": lambda: 5} if hvd.rank() == 0 else None)["f"]() == 5
    assert hvd.allgather_object("x" * hvd.rank()) == ["", "x", "xx"]


@on(3)
def test_counts_past_32_bits_are_refused():
    x, big = torch.ones(3), 2**32 + 1
    for words, call in [
        (str(big), lambda: hvd.alltoall(x, [big, 1, 1])),
        (str(big), lambda: hvd.alltoall(x, torch.tensor([big, 1, 1]))),
        (str(2 - big), lambda: hvd.alltoall_async(x, np.array([2 - big, 1, 1]))),
        (str(big), lambda: hvd.alltoall(torch.empty(3 * big, 0))),
        (str(big), lambda: hvd.broadcast(x, big)),
        (str(big), lambda: hvd.broadcast_parameters([x], big)),
        (str(big), lambda: hvd.allreduce(x, op=big)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert hvd.allgather(torch.empty(big, 0)).shape == (3 * big, 0)
    assert hvd.reducescatter(torch.empty(3 * big, 0)).shape == (big, 0)
