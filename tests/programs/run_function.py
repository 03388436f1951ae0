"""Calls hvd_tf.run, on the hosts that the argument names."""

import os
import sys

import numpy as np
import pytest

import hvd_tf


class Unusual(Exception):
    pass


def scale(values, factor):
    hvd_tf.init()
    return values * factor * hvd_tf.rank(), hvd_tf.allgather_object(hvd_tf.rank())


def fail(how):
    hvd_tf.init()
    if hvd_tf.rank() == 1:
        how()
    hvd_tf.allgather_object(0)


def throw():
    raise Unusual("the cause", 3)


options = dict(num_proc=2, hosts=(sys.argv[1:] or [None])[0])
values = np.random.rand(300_000)
for rank, (scaled, ranks) in enumerate(hvd_tf.run(scale, [values], {"factor": 2}, **options)):
    assert np.array_equal(scaled, values * 2 * rank) and ranks == [0, 1]
with pytest.raises(Unusual) as caught:
    hvd_tf.run(fail, [throw], **options)
assert caught.value.args == ("the cause", 3) and "on rank 1" in str(caught.value.__cause__)
assert "in throw" in str(caught.value.__cause__)
with pytest.raises(RuntimeError, match="status 5"):
    hvd_tf.run(fail, [lambda: os._exit(5)], **options)
print("all is well")
