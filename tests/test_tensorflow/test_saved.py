"""The graphs that programs/write_format_2.py stored open whole, and resume to the right values."""

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import session, v1
from harness.launch import TESTS
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd

SAVED = TESTS / "saved"


def adam_after(updates):
    """The weight and its moments, on a quadratic loss whose minimum is at 3."""
    weight, m, v = np.linspace(0, 1, 1100), 0, 0
    for t in range(1, updates + 1):
        m, v = 0.9 * m + 0.1 * (weight - 3), 0.999 * v + 0.001 * (weight - 3) ** 2
        weight = weight - 0.1 * (m / (1 - 0.9**t)) / np.sqrt(v / (1 - 0.999**t))
    return weight, m, v


@on(1, 2, 3)
def test_a_graph_with_sharding_accumulation_and_messages():
    assert callable(hvd.allreduce)  # registers the ops
    with session() as s:
        v1.train.import_meta_graph(f"{SAVED}/format2.meta").restore(s, f"{SAVED}/format2")
        s.run(v1.local_variables_initializer())
        by_name = {each.op.name: each for each in v1.global_variables()}
        feeds = {"target:0": 4.0 + 2 * hvd.rank() - hvd.size()}
        for updates in (2, 3, 4):
            for name in ("minimized", "applied", "accumulated"):
                state = [x for key, x in sorted(by_name.items()) if key.startswith(name)]
                assert_allclose(s.run(state), adam_after(updates), 1e-4, err_msg=name)
            for step in ("train", "accumulate", "accumulate"):
                s.run(step, feeds)
        if hvd.rank() == 0 and hvd.size() > 1:
            assert s.run("sender_gradient:0", {"target:0": 3}) == 2 * 3 + 2 * 6 * 2
        if hvd.rank() == 1:
            assert_array_equal(s.run(["received:0", "receiver_gradient:0"], feeds)[0], [3, 6])


@pytest.mark.skipif(tf.__version__ < "2", reason="1.15 has no jit_compile")
@on(2)
def test_a_compiled_function_with_collectives():
    assert callable(hvd.allreduce)
    loaded, rank = tf.saved_model.load(str(SAVED / "format2_compiled")), hvd.rank()
    assert_array_equal(loaded.weight.numpy(), [5, 6])
    results = loaded.step(tf.constant([1.0, 2.0]) + 10 * rank)
    assert_array_equal(loaded.weight.numpy(), [5 + 2 * 12, 6 + 2 * 14])
    assert {name: value.numpy().tolist() for name, value in results.items()} == {
        "broadcast": [11, 12],
        "gathered": [1, 2, 11, 12],
        "swapped": [1 + rank, 11 + rank],
        "scattered": [12 + 2 * rank],
    }
