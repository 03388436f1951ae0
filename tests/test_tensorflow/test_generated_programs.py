"""Seeded v1 training programs, which hold every allowed pair of features, against one process.

SEEDS=0:200 in the environment runs that range in place of the usual few.
"""

import contextlib
import random
from unittest import mock

import pytest
import tensorflow as tf
from harness import covering
from harness.graphs import control_flow, v1
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf as hvd
from hvd_tf._core.training import combinations as table
from hvd_tf._core.training import sharding
from test_tensorflow.programs import Distributed, OneProcess, Program


def cases(with_process_set):
    return covering.cases(table.V1, ("tf1.15", "latest"), with_process_set, tf.__version__ >= "2")


def programs_of(seed):
    """In some seeds a second graph takes turns with the first, which a join would upset."""
    draw, features = random.Random(seed), covering.features_for(table.V1, seed)
    fewer = covering.some_of(table.V1, features - {table.EAGER, table.XLA}, draw, 0.5)
    both = [features, fewer][: 1 + (seed % 4 == 1 and table.JOIN not in features)]
    return [Program(f"{seed} {i}", each) for i, each in enumerate(both)]


@mock.patch.object(sharding, "MIN_ELEMENTS", 4)  # some shares are then empty
def check(programs, folder, draw):
    """After every event, all weights must be right."""
    first, is_named = programs[0], draw.random() < 0.5
    version = 2 if first.is_eager or first.is_compiled else draw.choice([1, 2])
    with covering.Team(first.features()) as team, control_flow(version):
        ours = [
            Distributed(program, team, f"model{i}" if is_named else None, folder / str(i))
            for i, program in enumerate(programs)
        ]
        theirs = [OneProcess(program, team) for program in programs if team.rank is not None]
        for event in range(len(first.events)):
            for run in ours + theirs:
                if event < len(run.program.events):
                    run.play(event)
            for shared, whole in zip(ours, theirs):
                actual, expected = shared.weights(), whole.weights()
                for name in actual:
                    message = f"{name} after {event}: {whole.program}"
                    tolerance = whole.program.tolerance()
                    assert_allclose(actual[name], expected[name], 0, tolerance, False, message)
        for run in ours + theirs:
            run.close()


@on(2)
@pytest.mark.parametrize("seed", cases(with_process_set=False))
def test_a_generated_program(seed, tmp_path):
    check(programs_of(seed), tmp_path, random.Random(seed))


@on("2+1")
@pytest.mark.parametrize("seed", cases(with_process_set=True))
def test_a_generated_program_on_a_process_set(seed, tmp_path):
    check(programs_of(seed), tmp_path, random.Random(seed))


@on(2)
def test_every_pair_is_generated_or_refused():
    seeds = range(len(covering.covering_set(table.V1)))
    covering.assert_covered(table.V1, [programs_of(seed)[0].features() for seed in seeds])


@on(2)
@pytest.mark.legs("latest")
@pytest.mark.skipif(tf.__version__ < "2", reason="1.15 has no jit_compile")
@pytest.mark.parametrize("row", covering.refusals(table.V1))
def test_a_refused_pair_is_named(row):
    def train(features, options):
        is_eager = bool({table.EAGER, table.XLA, table.JOIN}.intersection(features))
        with contextlib.nullcontext() if is_eager else tf.Graph().as_default():
            weight = tf.Variable(tf.ones([2000]), name="weight")
            optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.1), **options)

            def loss():
                return tf.reduce_sum(tf.gather(weight, [0]) if table.SPARSE in features else weight)

            def step():
                optimizer.minimize(loss, var_list=[weight])

            (tf.function(step, jit_compile=True) if table.XLA in features else step)()

    errors = ValueError, NotImplementedError, tf.errors.FailedPreconditionError
    covering.assert_refused(row, train, hvd.join, errors)
