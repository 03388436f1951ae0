"""Seeded Keras programs, which hold every allowed pair of features, against one process.

To run more of them:

    SEEDS=0:200 scripts/test latest tests/test_keras/test_generated_programs.py
"""

import warnings
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from harness import covering
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf
import hvd_tf.keras as hvd
from hvd_tf._core.training import combinations as table
from hvd_tf._core.training import sharding
from test_keras.models import IS_1, keras, sgd
from test_keras.models import environment as environment
from test_keras.programs import Members, Trainer, batches_of, draw

pytestmark = pytest.mark.skipif(
    IS_1, reason="1.15 has no train_step, and graph mode no custom loops"
)


@mock.patch.object(sharding, "MIN_ELEMENTS", 4)  # some shares are then empty
def check(seed, folder):
    program, numbers = draw(seed), np.random.RandomState(seed)
    tolerance = 3e-3 if program.options.get("compression") is hvd.Compression.fp16 else 5e-5
    with covering.Team(program.features()) as team, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras warns of every unused weight
        shared = Trainer(program, team)
        whole = (Members if "sync_every" in program.options else Trainer)(program)
        for number, phase in enumerate(program.phases):
            batches, before = batches_of(phase, numbers), whole.layers()[1].kernel.numpy()
            shared.run(phase, batches)
            if team.rank is not None:
                whole.run_plainly(phase, batches)
                assert np.abs(whole.layers()[1].kernel.numpy() - before).max() > 2 * tolerance
                for pair in zip(shared.weights(team.rank), whole.weights(team.rank)):
                    assert_allclose(*pair, 0, tolerance, False, f"phase {number} of {program}")
            if phase.then_resumes:
                shared.resume(folder)
                shared.make_second_optimizer(), whole.make_second_optimizer()
    keras.backend.clear_session()  # the ranks have made different numbers of layers


@on(2)
@pytest.mark.parametrize("seed", covering.cases(table.KERAS, ["tf2.15"], with_process_set=False))
def test_a_generated_program(seed, tmp_path):
    check(seed, tmp_path)


@on("2+1")
@pytest.mark.parametrize("seed", covering.cases(table.KERAS, ["latest"], with_process_set=True))
def test_a_generated_program_on_a_process_set(seed, tmp_path):
    check(seed, tmp_path)


@on(2)
def test_every_pair_is_generated_or_refused():
    seeds = range(len(covering.covering_set(table.KERAS)))
    covering.assert_covered(table.KERAS, [draw(seed).features() for seed in seeds])


@on(2)
@pytest.mark.parametrize("row", covering.refusals(table.KERAS))
def test_a_refused_pair_is_named(row):
    def train(features, options):
        weight, optimizer = tf.Variable(tf.ones([2000])), hvd.DistributedOptimizer(sgd(), **options)

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.gather(weight, [0]) if table.SPARSE in features else weight)
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

        (tf.function(step, jit_compile=True) if table.XLA in features else step)()

    errors = ValueError, NotImplementedError, tf.errors.FailedPreconditionError
    covering.assert_refused(row, train, hvd_tf.join, errors)
