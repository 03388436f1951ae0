"""Collectives among some of the ranks."""

import random
import re

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import session
from harness.launch import TESTS, Launch, run
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd

PROGRAM = TESTS / "programs" / "process_sets.py"


@on(3, "2+1")
def test_every_collective_in_overlapping_sets():
    sets = [hvd.add_process_set(ranks) for ranks in ([0, 1], [2, 1], [0, 2], [2])]
    mine = [each for each in sets if each.included()]
    random.Random(hvd.rank()).shuffle(mine)
    value = np.full(4, hvd.rank() + 1.0)
    with session() as s:
        ops = [
            [
                hvd.allreduce(value, process_set=each),
                hvd.broadcast(value, each.ranks[-1], process_set=each),
                hvd.allgather(value, process_set=each),
                hvd.alltoall(value, process_set=each),
                hvd.reducescatter(value, process_set=each),
                hvd.allreduce(value, op=hvd.Adasum, process_set=each),
            ]
            for each in mine
        ]
        for _ in range(20):
            results = s.run(ops)
    for each, (mean, copy, rows, swapped, share, adasum) in zip(mine, results):
        values = np.add(each.ranks, 1.0)
        assert_array_equal([*mean, *share], values.mean())
        assert_allclose(adasum, values.mean())
        assert_array_equal(copy, values[-1])
        assert_array_equal(rows, np.repeat(values, 4))
        assert_array_equal(swapped, np.repeat(values, 4 // each.size()))
    assert all(hvd.remove_process_set(each) for each in sets)


@on(3, "2+1")
def test_a_set_from_inside_and_outside():
    pair = hvd.ProcessSet([2, 1])
    assert (pair.size(), pair.rank(), pair.included()) == (None, None, hvd.rank() > 0)
    with pytest.raises(ValueError, match="not registered"):
        hvd.allreduce(1, process_set=pair)
    assert hvd.add_process_set(pair) is pair
    assert str(pair) == "ProcessSet(process_set_id=1, ranks=[1, 2], mpi_comm=None)"
    queries = [
        hvd.size_op(1),
        hvd.process_set_included_op(1),
        hvd.size_op(9),
        hvd.process_set_included_op(9),
    ]
    assert [x.numpy() for x in queries] == [2, hvd.rank() > 0, -3, -3]
    weight = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = weight * (hvd.rank() + 1.0)
    grad = hvd.DistributedGradientTape(tape, process_set=pair).gradient(loss, weight)
    assert grad.numpy() == (2.5 if pair.included() else 1)
    if pair.included():
        assert pair.rank() == hvd.rank() - 1
        assert hvd.broadcast_object(hvd.rank(), 2, process_set=pair) == 2
        with tf.GradientTape() as tape:
            loss = hvd.broadcast(weight, 2, process_set=pair) * float(hvd.rank())
        assert tape.gradient(loss, weight).numpy() == (1.5 if hvd.rank() == 2 else 0)
        with pytest.raises(
            tf.errors.InvalidArgumentError, match="root_rank is 0, but process set 1"
        ):
            hvd.broadcast(1, 0, process_set=pair)
        with pytest.raises(
            tf.errors.FailedPreconditionError, match="rank 1 has shape .* rank 2 has"
        ):
            hvd.allreduce(np.ones(hvd.rank()), process_set=pair)
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="set 1 does not hold rank 0"):
            hvd.allreduce(1, process_set=pair)
    assert hvd.remove_process_set(pair) and pair.process_set_id is None
    assert not hvd.remove_process_set(pair) and not hvd.remove_process_set(hvd.global_process_set)


@on(2)
def test_bad_sets_are_refused_on_every_rank():
    for ranks, message in [
        ([0, 0], "distinct"),
        ([5], "from 0 to 1"),
        ([], "distinct"),
        ([0, 1], "exists already"),
        ([hvd.rank()], r"rank 1 gave \[1\]"),
        ("01", "takes ranks"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.add_process_set(ranks)


@pytest.mark.parametrize("layout", [4, "2+2"])
def test_static_sets_and_communicators(layout):
    assert run(layout, [PROGRAM, "static"]).count("all is well") == 4


def test_a_stall_report_names_only_members():
    limits = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "1", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "2"}
    with Launch(3, [PROGRAM, "stalls"], limits) as job:
        assert job.wait() != 0
        assert re.search("rank 1 waits for .* in process set 1.*\n +rank 2 never asked", job.output)
