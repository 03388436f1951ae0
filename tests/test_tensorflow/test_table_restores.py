"""Lookups in a table that not every rank has restored, with no broadcast in between."""

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import session, v1
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf as hvd
from test_tensorflow.tables import FIRST, WIDTH, PlainTable

USERS = FIRST["users"]
IDS = np.arange(len(USERS))


def frozen_table():
    return hvd.ShardedEmbedding(len(USERS), WIDTH, tf.zeros_initializer(), "users", trainable=False)


def saved(values, tmp_path, name="model"):
    """By one process. Only this rank sees the folder."""
    table = PlainTable(len(values), WIDTH, values, "users")
    return tf.train.Checkpoint(table=table).save(str(tmp_path / f"{name} {hvd.rank()}" / "model"))


def restore(table, path, ranks):
    if hvd.rank() in ranks:
        tf.train.Checkpoint(table=table).restore(path)


def nested(table):
    """The inner function has been traced before the outer one is."""
    inner = tf.function(lambda: table(IDS)).get_concrete_function()
    return tf.function(lambda: inner())


WAYS = {
    "eager": lambda table: lambda: table(IDS),
    "traced": lambda table: tf.function(lambda: table(IDS)),
    "nested": nested,
}


@on(2, 3)
@pytest.mark.parametrize("way", WAYS)
def test_a_lookup_gives_the_rows_that_one_rank_has_restored(way, tmp_path):
    table = frozen_table()
    look_up = WAYS[way](table)
    for shift, ranks in enumerate([[0], [0], range(hvd.size()), [hvd.size() - 1]]):
        restore(table, saved(USERS + shift, tmp_path, shift), ranks)
        assert_allclose(look_up(), USERS + shift)


@on(2)
def test_a_broadcast_after_the_first_step_keeps_that_step(tmp_path):
    table = hvd.ShardedEmbedding(len(USERS), WIDTH, name="users")
    restore(table, saved(USERS, tmp_path), [0])
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.25))
    optimizer.minimize(lambda: tf.nn.l2_loss(table(IDS)), var_list=[table.variable])
    hvd.broadcast_variables([table.variable], 0)
    assert_allclose(table(IDS), 0.75 * USERS, rtol=1e-6)


@on(3)
def test_a_rank_does_not_choose_between_two_checkpoints(tmp_path):
    table = frozen_table()
    restore(table, saved(USERS + hvd.rank(), tmp_path), [0, 1])
    with pytest.raises(ValueError, match="'users' .* rank 2 has not. .* the same checkpoint"):
        table(IDS)
    hvd.broadcast_variables([table.variable], 1)
    assert_allclose(table(IDS), USERS + 1)


@on(2)
def test_a_sessions_first_lookup_raises(tmp_path):
    with session() as s:
        PlainTable(len(USERS), WIDTH, USERS, "users")
        s.run(v1.global_variables_initializer())
        path = v1.train.Saver().save(s, str(tmp_path / f"model {hvd.rank()}"))
    with session() as s:
        vectors = frozen_table()(IDS)
        s.run(v1.global_variables_initializer())
        if hvd.rank() == 0:
            v1.train.Saver().restore(s, path)
        for _ in range(2):
            with pytest.raises(ValueError, match="Rank 0 has restored .*'users'.* rank 1 has not"):
                s.run(vectors)
        s.run(hvd.broadcast_global_variables(0))
        assert_allclose(s.run(vectors), USERS)
