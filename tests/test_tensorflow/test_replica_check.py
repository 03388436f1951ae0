"""A v1 optimizer compares its replicas by itself, and makes them equal."""

import contextlib
import warnings
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import session, v1
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd
from hvd_tf._core.training import replicas
from hvd_tf._tensorflow.training import replica_set

HAS_XLA = tf.__version__ >= "2"
GRAPHS = ["reference", "resource", "callable"]
MODES = [*GRAPHS, "eager", "function", *["xla", "xla in a function"] * HAS_XLA]


class Model:
    """Adam on ``same`` and ``other``, which start from 1 and from ``start``, and on ``own``."""

    def __init__(self, s, mode, start, is_plain=False, **options):
        self.s = s
        values = {"same": 1.0, "other": start, "own": 5.0 + hvd.rank()}
        self.weights = [
            v1.Variable(np.full(3, x, np.float32), name=name, use_resource=mode != "reference")
            for name, x in values.items()
        ]
        self.global_step = v1.Variable(0, False, name="step", dtype=tf.int64)
        self.optimizer = v1.train.AdamOptimizer(0.01)
        if not is_plain:
            self.optimizer = hvd.DistributedOptimizer(self.optimizer, **options)
            self.optimizer.register_local_var(self.weights[2])

        def loss():
            return tf.add_n([tf.reduce_sum(x * x) for x in self.weights])

        def step():
            self.optimizer.minimize(loss, self.global_step, self.weights)

        if s:
            self.train = self.optimizer.minimize(loss(), self.global_step)
            s.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
            self.step = s.make_callable(self.train) if mode == "callable" else self.run_train
        elif mode.startswith("xla"):
            compiled = tf.function(step, jit_compile=True)
            self.step = compiled if mode == "xla" else tf.function(lambda: compiled())
        else:
            self.step = tf.function(step) if mode == "function" else step

    def run_train(self):
        self.s.run(self.train)

    def take(self, steps):
        for _ in range(steps):
            self.step()

    def read(self, variables):
        return self.s.run(variables) if self.s else [x.numpy() for x in variables]

    def state(self):
        """All but what belongs to ``own``."""
        state = [x for x in self.optimizer.variables() if not x.name.startswith("own")]
        return np.hstack(self.read([*self.weights[:2], *state, self.global_step]))

    def own(self):
        own = self.weights[2]
        return np.hstack(self.read([own, self.optimizer.get_slot(own, "m")]))


@contextlib.contextmanager
def model_in(mode, start=2.0, **options):
    with session() if mode in GRAPHS else contextlib.nullcontext() as s:
        yield Model(s, mode, start, **options)


@contextlib.contextmanager
def reports(*expected, root=0, by=0):
    """Each of the warnings lists these names."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    texts = [str(each.message) for each in caught if "replicas differ" in str(each.message)]
    wanted = [replicas.REPAIRED.format(len(x.split()), root, x) for x in expected]
    assert texts == (wanted if hvd.rank() == by else [])


def are_equal(value, process_set=hvd.global_process_set):
    first, *others = hvd.allgather_object(value, process_set=process_set)
    return all(np.array_equal(first, each) for each in others)


@on(2)
@pytest.mark.parametrize("mode", MODES)
def test_a_forgotten_broadcast(mode):
    with model_in(mode, 2.0 + hvd.rank()) as model, reports("other"):
        if model.s:
            model.s.graph.finalize()
        model.take(7)
        assert not are_equal(model.state())
        model.take(1)
        assert are_equal(model.state())
        assert_allclose(model.read(model.weights)[1], 2 - 0.08, atol=1e-3)  # as rank 0 had it
        assert_allclose(model.own()[0], 5 + hvd.rank() - 0.08, atol=1e-3)
        assert not are_equal(model.own()[3:])
        model.take(2)
        assert are_equal(model.state())


@on(2)
def test_sharded_state_is_repaired_too():
    with session() as s, reports("weight"):
        weight = v1.get_variable("weight", initializer=tf.fill([50_000], 1.0 + hvd.rank()))
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(0.5, 0.5), sharded=True)
        train, velocity = optimizer.minimize(tf.reduce_sum(weight)), 0
        slot, expected = optimizer.get_slot(weight, "momentum"), 1
        s.run(v1.global_variables_initializer())
        s.run(slot.assign(tf.fill([50_000], 64.0 * hvd.rank())))
        for _ in range(10):
            s.run(train)
            velocity = velocity / 2 + 1
            expected -= velocity / 2
        assert_allclose(s.run([weight, slot]), np.repeat([[expected], [velocity]], 50_000, 1))


@on(2)
def test_it_can_be_turned_off():
    with model_in("resource", 2.0 + hvd.rank(), check_replicas=False) as model, reports():
        model.take(17)
        assert not are_equal(model.state())


@on(2)
def test_rounding_is_made_equal_silently():
    with model_in("reference", 2.0 + 1e-6 * hvd.rank()) as model, reports():
        model.take(7)
        assert not are_equal(model.state())
        model.take(1)
        assert are_equal(model.state())


@on(2)
@pytest.mark.legs("tf1.15")
def test_a_later_race_and_the_root_of_the_scripts_broadcast():
    with model_in("reference", 2.0 + hvd.rank()) as model:
        race = model.weights[0].assign_add([0, 0, float(hvd.rank())])
        with reports():
            model.take(1)
            model.s.run(hvd.broadcast_global_variables(1))
            model.take(9)
        assert_allclose(model.read(model.weights)[1], 3 - 0.1, atol=1e-3)
        model.take(replicas.PERIOD - 3)
        model.s.run(race)
        with reports("same", root=1):
            model.take(1)
        assert are_equal(model.state()) and model.state()[2] > 0.9


@on(2)
@pytest.mark.legs("tf1.15")
def test_a_first_call_of_many_updates_leaves_time_for_a_broadcast():
    with model_in("eager", 2.0 + hvd.rank()) as model, reports():
        tf.function(lambda: model.take(10), autograph=False)()
        hvd.broadcast_variables(model.weights[:2], 1)
        assert_allclose(model.read(model.weights)[1], 3 - 0.1, atol=1e-3)


@on(2)
@pytest.mark.parametrize("options", [{"backward_passes_per_step": 3}, {"op": hvd.Adasum}], ids=str)
def test_updates_are_counted(options):
    with model_in("reference", 2.0 + hvd.rank(), **options) as model, reports("other"):
        model.take(8 * options.get("backward_passes_per_step", 1) - 1)
        assert not are_equal(model.state())
        model.take(1)
        assert are_equal(model.state())


@on(2)
def test_a_gradient_that_the_script_keeps_to_each_rank():
    with session() as s, reports():
        shared, own = (v1.get_variable(x, initializer=1.0) for x in ("shared", "own"))
        loss = shared + own * hvd.rank()
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
        pairs = [*optimizer.compute_gradients(loss, [shared]), (tf.gradients(loss, own)[0], own)]
        train = optimizer.apply_gradients(pairs)
        s.run(v1.global_variables_initializer())
        for _ in range(10):
            s.run(train)
        assert s.run([shared, own]) == [-9, 1 - 10 * hvd.rank()]


@on(2)
def test_a_gradient_that_the_script_has_reduced():
    with session() as s, reports("weight"):
        weight = v1.get_variable("weight", initializer=1.0 + hvd.rank())
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
        train = optimizer.apply_gradients(
            [(hvd.allreduce(tf.gradients(weight, weight)[0]), weight)]
        )
        s.run(weight.initializer)
        for _ in range(10):
            s.run(train)
        assert s.run(weight) == -9


@on(3)
def test_while_the_root_has_joined():
    with model_in("resource", 2.0 + hvd.rank()) as model, reports("other", root=1, by=1):
        model.take(10 if hvd.rank() else 2)
        model.s.run(hvd.join())
        assert are_equal(model.state())
        assert_allclose(model.read(model.weights)[1], 3 - 0.1, atol=5e-3)


@on(2)
@pytest.mark.parametrize("mode", [x for x in MODES if x != "callable"])
def test_join_brings_the_early_rank_up_to_date(mode):
    with model_in(mode) as model, reports():
        join = model.s.make_callable(hvd.join()) if model.s else hvd.join
        join = tf.function(lambda: hvd.join()) if mode == "function" else join
        for steps, total in [((2, 4), 4), ((6, 1), 10)]:
            model.take(steps[hvd.rank()])
            own, longest = model.own(), hvd.rank() == np.argmax(steps)
            before = model.state()
            assert int(join()) == np.argmax(steps)
            assert are_equal(model.state()) and model.state()[-1] == total
            assert np.array_equal(model.state(), before) == longest
            assert_array_equal(model.own(), own)


@on(2)
def test_join_after_equally_many_steps_changes_nothing():
    with model_in("resource", 2.0 + hvd.rank()) as model:
        model.take(2)
        before = model.state()
        model.s.run(hvd.join())
        assert_array_equal(model.state(), before)


@on(2)
def test_a_join_that_is_built_before_the_optimizer_and_unfinished_passes():
    with session() as s, reports():
        join = hvd.join()
        model = Model(s, "reference", 2.0, backward_passes_per_step=2)
        for steps, total in [((0, 3), 3), ((2, 1), 5), ((15, 15), 20)]:
            model.take(steps[hvd.rank()])
            s.run(join)
            assert are_equal(model.state()) and model.state()[-1] == total


@on(2)
def test_an_eager_rank_that_took_no_step():
    with model_in("eager") as model, reports():
        hvd.broadcast_variables(model.weights, 0)
        model.take(3 * hvd.rank())
        hvd.join()
        assert are_equal(model.state()[:-1]) and model.state()[0] < 0.98
        model.take(6)
        assert are_equal(model.state()[:-1])
    with model_in("eager") as model, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.take(3 * hvd.rank())
        hvd.join()
        assert any("lacks the new values" in str(x.message) for x in caught) == (hvd.rank() == 0)
        model.take(9)  # both count from the join
        assert are_equal(model.state()[:6])


@on(3)
def test_in_a_process_set():
    pair = hvd.add_process_set([1, 2])
    with model_in("resource", 2.0 + hvd.rank(), process_set=pair) as model:
        with reports("other", root=1, by=1):
            model.take(9 if pair.included() else 3)
            model.s.run(hvd.join())
        assert not pair.included() or are_equal(model.state(), pair)
        assert_allclose(model.state()[3], 3 - 0.09 if pair.included() else 2 - 0.03, atol=5e-3)
    hvd.remove_process_set(pair)


@on(2)
def test_a_stripped_graph_still_trains():
    with model_in("reference") as model:
        stripped = hvd.strip_collectives(model.s.graph.as_graph_def())
    assert "HvdTf" not in {node.op[:5] for node in stripped.node}
    with session() as s:
        tf.import_graph_def(stripped, name="")
        s.run("init")
        s.run(model.train.name)
        assert_allclose(s.run("other:0"), 1.99)


@on(2)
def test_ranks_whose_calls_end_at_other_updates_do_not_wait_for_ever():
    with model_in("function") as model, mock.patch.object(replica_set, "_PATIENCE_SECONDS", 0.2):

        @tf.function
        def epoch(steps):
            for _ in tf.range(steps):
                model.step()

        model.take(1)
        epoch(tf.constant(8 + 4 * hvd.rank()))
        hvd.join()
        assert are_equal(model.state()) and model.state()[-1] == 13


@on(2)
@pytest.mark.skipif(not HAS_XLA, reason="TensorFlow 1.15 compiles no collectives")
def test_a_step_that_was_traced_before_it_is_compiled():
    with model_in("function", 2.0 + hvd.rank()) as model, reports("other"):
        model.take(1)
        traced = model.step
        model.step = tf.function(lambda: traced(), jit_compile=True)
        model.take(7)
        assert are_equal(model.state())
