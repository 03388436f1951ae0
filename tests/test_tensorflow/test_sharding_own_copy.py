"""Whatever a script does to a sharded weight or its state, each rank has a copy of its own."""

import contextlib
import os
import re
import threading
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import session, v1
from harness.legs import on_leg
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd

COUNT = 3000
RAMP = np.linspace(0, 1, COUNT, dtype="f")
MODES = ["reference", on_leg("resource", "tf1.15"), "eager", on_leg("function", "latest")]


class Trainer:
    """Momentum on a quadratic loss, beside NumPy's account of every rank's weight and slot."""

    def __init__(self, mode, s):
        self.run = s.run if s else lambda x: x.numpy() if hasattr(x, "numpy") else x
        self.weights, self.slots = np.tile(RAMP, (hvd.size(), 1)), np.zeros((hvd.size(), COUNT))
        self.weight = v1.Variable(RAMP, use_resource=mode != "reference", name="weight")
        self._size = v1.Variable(0, False, use_resource=True)
        self.inner = v1.train.MomentumOptimizer(0.25, 0.5)
        self.optimizer = hvd.DistributedOptimizer(self.inner, sharded=True)
        self._step = self.minimize
        if mode == "function":
            self._step = tf.function(lambda: self.minimize() and None, autograph=False)
        if s:
            op = self.minimize()
            self._step = lambda: s.run(op)
            s.run(v1.global_variables_initializer())

    def minimize(self):
        def noting_size(inner, grad, var):
            with tf.control_dependencies([self._size.assign(tf.size(grad))]):
                return rule(inner, grad, var)

        def loss():
            return tf.reduce_sum(tf.square(self.weight - hvd.rank())) / 2

        rule = v1.train.MomentumOptimizer._resource_apply_dense
        with mock.patch.object(v1.train.MomentumOptimizer, "_resource_apply_dense", noting_size):
            given = loss if tf.executing_eagerly() else loss()
            return self.optimizer.minimize(given, var_list=[self.weight])

    @property
    def slot(self):
        return self.optimizer.get_slot(self.weight, "momentum")

    def step(self):
        """Checks the values. Returns whether the update was split."""
        self._step()
        self.slots = 0.5 * self.slots + self.weights.mean(0) - (hvd.size() - 1) / 2
        self.weights = self.weights - 0.25 * self.slots
        self.check()
        return self.run(self._size) < COUNT

    def check(self):
        assert_allclose(self.run(self.weight), self.weights[hvd.rank()], 1e-5, 1e-5)
        assert_allclose(self.run(self.slot), self.slots[hvd.rank()], 1e-5, 1e-5)

    def broadcast(self, root):
        self.run(hvd.broadcast_variables([self.weight, self.slot], root))
        self.weights[:], self.slots[:] = self.weights[root], self.slots[root]


@contextlib.contextmanager
def training(mode):
    with contextlib.ExitStack() as stack:
        is_graph = mode in ("reference", "resource")
        yield Trainer(mode, stack.enter_context(session()) if is_graph else None)


def shared_files():
    with open("/proc/self/maps") as maps:
        return set(re.findall(r"(\d+) +/memfd:hvd_tf", maps.read()))


@on(2, "2+2")
@pytest.mark.parametrize("mode", MODES)
def test_a_broadcast_gives_what_the_root_restored_however_late(mode):
    with training(mode) as t:
        t.run(t.weight.assign(RAMP * 7 * hvd.rank()))
        t.weights *= 7 * np.arange(hvd.size())[:, None]
        assert not any([t.step(), t.step()])
        t.broadcast(1)
        assert t.step()
        if hvd.rank() == 0:
            t.run([t.weight.assign(RAMP + 5), t.slot.assign(-RAMP)])
        t.weights[0], t.slots[0] = RAMP + 5, -RAMP
        assert not any([t.step(), t.step()])
        t.broadcast(0)
        assert t.step()


WRITES = {
    "sliced assign": lambda x: x[5:9].assign(x[5:9] + 1),
    "assign_add": lambda x: x.assign_add(np.isin(np.arange(COUNT), range(5, 9)).astype("f")),
    "scatter_add": lambda x: v1.scatter_add(x, [5, 6, 7, 8], tf.ones([4])),
    "scatter_nd_add": lambda x: v1.scatter_nd_add(x, [[5], [6], [7], [8]], tf.ones([4])),
}


@on(2)
@pytest.mark.parametrize("mode", ["reference", "eager"])
@pytest.mark.parametrize("write", list(WRITES))
def test_a_write_in_place_changes_only_this_rank(mode, write):
    """Rank 1 writes to what is in the share of rank 0."""
    for name, writers in [("slot", [0, 1]), ("slot", [1]), ("weight", [0, 1]), ("weight", [1])]:
        with training(mode) as t:
            t.step()
            if hvd.rank() in writers:
                t.run(WRITES[write](getattr(t, name)))
            getattr(t, f"{name}s")[writers, 5:9] += 1
            hvd.allgather_object("written")
            t.check()
            assert [t.step(), t.step()] == [len(writers) == 2] * 2


@on(2)
@pytest.mark.parametrize("mode", ["resource", "eager"])
def test_a_value_that_one_rank_took_stays_as_it_was(mode):
    with training(mode) as t:
        t.step()
        copy = v1.Variable(RAMP, use_resource=True)
        for take in (lambda x: x, lambda x: tf.reshape(x, [-1])[:COUNT]):
            for variable in (t.slot, t.weight):
                expected = t.run(variable)
                if hvd.rank() == 1:
                    t.run(copy.assign(take(variable.read_value()), read_value=False))
                assert t.step()
                assert hvd.rank() == 0 or np.array_equal(t.run(copy), expected)
        # The slot itself then no longer refers to what was taken.
        expected = t.run(t.slot)
        t.run(copy.assign(t.slot, read_value=False))
        t.run(t.slot.assign(RAMP))
        t.slots[:] = RAMP
        assert t.step()
        assert_array_equal(t.run(copy), expected)


@on(2)
@pytest.mark.parametrize("mode", ["reference", "eager", on_leg("function", "latest")])
def test_the_state_stays_in_one_place_while_nothing_holds_it(mode):
    with training(mode) as t:
        t.step()
        before = shared_files()
        assert all([t.step(), t.step()]) and shared_files() <= before


@on(2)
def test_savers_in_a_thread_and_in_a_forked_child():
    with training("eager") as t:
        t.step()
        expected, (reader, writer) = t.slot.numpy(), os.pipe()
        child = hvd.rank() == 0 and os.fork()
        if child is not False and child == 0:
            try:
                os.read(reader, 1)
                os._exit(int(not np.array_equal(t.slot.numpy(), expected)))
            finally:
                os._exit(2)
        assert t.step()
        os.write(writer, b"x")
        os.close(reader), os.close(writer)
        assert not child or os.waitpid(child, 0)[1] == 0

        expected, taken = t.slot.numpy(), []
        thread = threading.Thread(target=lambda: taken.append(t.slot.read_value()))
        thread.start(), thread.join()
        assert t.step()
        assert_array_equal(taken[0], expected)


@on(2)
def test_a_plain_optimizer_updates_the_same_slot_on_one_rank():
    with training("eager") as t:
        for grad in (tf.IndexedSlices(tf.ones([COUNT]), tf.range(COUNT)), tf.ones([COUNT])):
            t.step()
            if hvd.rank() == 0:
                t.inner.apply_gradients([(grad, t.weight)])
            t.slots[0] = 0.5 * t.slots[0] + 1
            t.weights[0] -= 0.25 * t.slots[0]
            hvd.allgather_object("updated")
            t.check()
            t.broadcast(0)


@on(2)
@pytest.mark.parametrize("resource", [False, True])
def test_two_updates_of_a_weight_that_nothing_orders(resource):
    with session(inter_op_parallelism_threads=4) as s:
        weight = v1.Variable(np.zeros(300_000, "f"), use_resource=resource)
        rules = [v1.train.MomentumOptimizer(rate, 0.0, use_locking=True) for rate in (1.0, 2.0)]
        steps = [
            hvd.DistributedOptimizer(rule, sharded=True).minimize(weight * (2.0 * hvd.rank()))
            for rule in rules
        ]
        s.run(v1.global_variables_initializer())
        s.run(steps[0])
        for count in range(1, 7):
            s.run(steps)
            assert_array_equal(s.run(weight), -1 - 3 * count)
