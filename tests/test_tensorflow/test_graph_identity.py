"""Graphs that use the same keys never sum each other's tensors in silence."""

import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from harness.graphs import v1
from harness.ranks import on

import hvd_tf as hvd

SLOPES = (1.0, 100.0)
_tests = itertools.count()


class Model:
    """A graph and a session. Each ``run`` should give the slope."""

    def __init__(self, kind, label, slope, name=None):
        with tf.Graph().as_default():
            if kind == "optimizer":
                weight = v1.Variable(0.0, name=label)
                sgd = v1.train.GradientDescentOptimizer(1.0)
                optimizer = hvd.DistributedOptimizer(sgd, name=name)
                ((self.result, _),) = optimizer.compute_gradients(weight * slope)
            elif kind == "variables":
                weight = v1.Variable(slope * (hvd.rank() == 0), name=label)
                sgd = v1.train.GradientDescentOptimizer(1.0)
                hvd.DistributedOptimizer(sgd, name=name or label).minimize(weight * slope)
                (self.result,) = hvd.broadcast_([weight], 0)
            else:
                self.result = hvd.allreduce(tf.constant(slope), name=name or label)
            self.session = v1.Session(config=hvd.session_config())
            self.session.run(v1.global_variables_initializer())

    def run(self):
        return self.session.run(self.result)


def builder(kind):
    """Its keys are new to the process, whatever tests ran before."""
    return functools.partial(Model, kind, f"w{next(_tests)}")


def in_opposite_orders(makers, patience=60):
    """Each thread gets its model, and then they run, in reverse on odd ranks.

    The second starts when the first is done, or after ``patience`` seconds. Returns the results
    or exceptions.
    """
    have_models, first_is_done = threading.Barrier(2), threading.Event()

    def work(index):
        model = makers[index]()
        have_models.wait(60)
        if index != hvd.rank() % 2:
            first_is_done.wait(patience)
        try:
            return model.run()
        finally:
            first_is_done.set()

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(work, index) for index in range(2)]
    return [future.exception() or future.result() for future in futures]


def ready(models):
    return [lambda model=model: model for model in models]


def assert_refused(results):
    for result in results:
        assert isinstance(result, tf.errors.FailedPreconditionError), results
        assert "give each graph its own name" in result.message


KINDS = pytest.mark.parametrize("kind", ["optimizer", "variables", "named op"])


@on(2)
@KINDS
def test_names_separate_graphs(kind):
    build = builder(kind)

    def makers():
        return [functools.partial(build, slope, f"model{next(_tests)}") for slope in SLOPES]

    assert in_opposite_orders(ready([make() for make in makers()]), patience=0.2) == [*SLOPES]
    assert in_opposite_orders(makers(), patience=0.2) == [*SLOPES]


@on(2)
@KINDS
def test_threads_that_cross_graphs_without_names_fail(kind):
    build = builder(kind)
    models = [build(slope) for slope in SLOPES]
    assert_refused(in_opposite_orders(ready(models)))
    assert [model.run() for model in models] == [*SLOPES]


@on(2)
def test_graphs_that_first_ran_in_turn_cannot_be_crossed_later():
    build = builder("optimizer")
    models = [build(slope) for slope in SLOPES]
    assert [model.run() for model in models * 2] == [*SLOPES] * 2
    assert_refused(in_opposite_orders(ready(models)))


@on(1, 2)
def test_graphs_that_threads_built_without_names():
    build = builder("optimizer")
    results = in_opposite_orders([functools.partial(build, slope) for slope in SLOPES])
    if hvd.size() == 1:
        assert results == [*SLOPES]
    else:
        assert_refused(results)


@on(2)
def test_one_rank_may_build_extra_graphs():
    build, models = builder("optimizer"), []
    for slope in SLOPES:
        if hvd.rank() == 0:
            build(-1.0)  # as an Estimator does to evaluate
        models.append(build(slope))
    assert [model.run() for model in models * 2] == [*SLOPES] * 2
