"""Checkpoints of sharded tables are those that plain TensorFlow writes and reads."""

import os
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import session, v1
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf as hvd
from hvd_tf._tensorflow.tables import blocks, bundles
from test_tensorflow.tables import (
    Model,
    assert_parts,
    assert_same_checkpoint,
    batch,
    placeholders,
    whole_batch,
)


def small_chunks():
    return mock.patch.object(blocks, "CHUNK_BYTES", 48), mock.patch.object(
        bundles, "CHUNK_BYTES", 3
    )


def build(is_sharded):
    """With a moving average, whose slots no optimizer makes."""
    model, inputs, optimizer = Model(is_sharded), placeholders(), v1.train.AdagradOptimizer(0.1)
    optimizer = hvd.DistributedOptimizer(optimizer) if is_sharded else optimizer
    step = optimizer.minimize(model.loss(*inputs), v1.train.get_or_create_global_step())
    with tf.control_dependencies([step]):
        average = v1.train.ExponentialMovingAverage(0.5).apply(model.weights)
    return model, lambda s, i: s.run(
        average, {inputs: tuple(batch(i) if is_sharded else whole_batch(i))}
    )


def plain_checkpoint(tmp_path, steps):
    """This rank's own copy."""
    with session() as s:
        _, step = build(False)
        s.run(v1.global_variables_initializer())
        for i in range(steps):
            step(s, i)
        folder = tmp_path / f"plain {hvd.rank()}"
        folder.mkdir(parents=True)
        return v1.train.Saver().save(s, str(folder / "model"), steps)


def monitored(folder, start, stop):
    with tf.Graph().as_default():
        _, step = build(True)
        with hvd.MonitoredTrainingSession(checkpoint_dir=folder, save_checkpoint_steps=2) as s:
            for i in range(start, stop):
                step(s, i)
                if hvd.rank() == 0:  # a run of one rank alone
                    assert s.run(v1.train.get_global_step()) == i + 1


def horovods_recipe(folder, start, stop):
    with tf.Graph().as_default():
        _, step = build(True)
        options = dict(hooks=[hvd.BroadcastGlobalVariablesHook(0)], config=hvd.session_config())
        folder = None if hvd.rank() else folder
        with v1.train.MonitoredTrainingSession(checkpoint_dir=folder, **options) as s:
            for i in range(start, stop):
                step(s, i)


def supervised(folder, start, stop):
    with tf.Graph().as_default():
        _, step = build(True)
        supervisor = hvd.Supervisor(logdir=folder, save_model_secs=1e-9, save_summaries_secs=0)
        with supervisor.managed_session() as s:
            for i in range(start, stop):
                step(s, i)


def by_hand(folder, start, stop):
    with session() as s:
        _, step = build(True)
        saver = v1.train.Saver()
        s.run(v1.global_variables_initializer())
        if hvd.rank() == 0 and start:
            saver.restore(s, tf.train.latest_checkpoint(folder))
        s.run(hvd.broadcast_global_variables(0))
        for i in range(start, stop):
            step(s, i)
        with hvd.saving_tables():
            if hvd.rank() == 0:
                saver.save(s, os.path.join(folder, "model"), stop)


WAYS = {each.__name__: each for each in (monitored, horovods_recipe, supervised, by_hand)}


def resume_and_compare(way, tmp_path):
    """Only rank 0 sees its folder. The first checkpoint is of one process."""
    plain_checkpoint(tmp_path, 1)
    folder = str(tmp_path / ("plain 0" if hvd.rank() == 0 else f"unseen {hvd.rank()}"))
    first, second = small_chunks()
    with first, second:
        for start, stop in (1, 3), (3, 5):
            way(folder, start, stop)
    if hvd.rank() == 0:
        ours = tf.train.latest_checkpoint(folder)
        assert_same_checkpoint(ours, plain_checkpoint(tmp_path / "again", 5))
        assert not [name for name in os.listdir(folder) if "temp" in name]


@on(2)
@pytest.mark.parametrize("way", WAYS)
def test_saving_and_resuming(way, tmp_path):
    resume_and_compare(WAYS[way], tmp_path)


@on(1, "2+1")
def test_saving_and_resuming_at_other_sizes(tmp_path):
    resume_and_compare(monitored, tmp_path)


@on(2)
def test_a_save_that_would_miss_a_part(tmp_path):
    with session() as s:
        model, _ = build(True)
        saver = v1.train.Saver({"renamed": model.users.variable})
        s.run(v1.global_variables_initializer())
        with pytest.raises(
            ValueError, match="only a part of ShardedEmbedding 'users'.*saving_tables"
        ):
            saver.save(s, str(tmp_path / "model"))
        assert not os.listdir(tmp_path)
        hvd.allgather_object(None)
        failure = OSError if hvd.rank() == 0 else RuntimeError
        full_disk = mock.patch.object(bundles.Draft, "add", side_effect=OSError("disk is full"))
        with pytest.raises(failure, match="disk is full"), full_disk, hvd.saving_tables():
            if hvd.rank() == 0:
                saver.save(s, str(tmp_path / "model"))
        assert not os.listdir(tmp_path)
        hvd.allgather_object(None)
        with hvd.saving_tables():  # every rank may save
            path = saver.save(s, str(tmp_path / f"of {hvd.rank()}"))
        assert_allclose(tf.train.load_variable(path, "renamed"), s.run(model.users(np.arange(23))))


@on(2)
def test_a_restore_on_another_rank_than_the_root(tmp_path):
    path = plain_checkpoint(tmp_path, 1)
    with session() as s:
        build(True)
        s.run(v1.global_variables_initializer())
        if hvd.rank() == 1:
            v1.train.Saver().restore(s, path)
        with pytest.raises(ValueError, match="Rank 1 has restored .*, but rank 0 has not"):
            s.run(hvd.broadcast_global_variables(0))


@on(2)
@pytest.mark.parametrize("then", ["saves", "trains"])
def test_a_restore_on_the_root_with_no_broadcast(then, tmp_path):
    path = plain_checkpoint(tmp_path, 1)
    with session() as s:
        (_, step), saver = build(True), v1.train.Saver()
        s.run(v1.global_variables_initializer())
        if hvd.rank() == 0:
            saver.restore(s, path)
        with pytest.raises(ValueError, match="Rank 0 has restored .*, but rank 1 has not"):
            for i in range(8 if then == "trains" else 0):
                step(s, i)
            with hvd.saving_tables():
                if then == "saves":
                    saver.save(s, str(tmp_path / f"mixed {hvd.rank()}"))


@on(2)
def test_a_warm_start_on_the_root_alone(tmp_path):
    path = plain_checkpoint(tmp_path, 2)
    with session() as s:
        model = Model(True)
        if hvd.rank() == 0:
            v1.train.init_from_checkpoint(path, {"/": "/"})
        s.run(v1.global_variables_initializer())
        s.run(hvd.broadcast_global_variables(0))
        assert_allclose(s.run(model.users(np.arange(23))), tf.train.load_variable(path, "users"))


@on(2)
@pytest.mark.parametrize("has_vocabulary", [False, True])
@pytest.mark.parametrize("ranks", [[0], [0, 1]])
def test_an_estimators_warm_start(has_vocabulary, ranks, tmp_path):
    path = plain_checkpoint(tmp_path, 0)
    expected, vocabularies = tf.train.load_variable(path, "users"), {}
    if has_vocabulary:
        old, new = (tmp_path / f"{name} {hvd.rank()}" for name in ("old", "new"))
        old.write_text("".join(f"{i}\n" for i in range(23)))
        new.write_text("".join(f"{22 - i}\n" for i in range(23)))
        vocabularies["users"] = v1.train.VocabInfo(str(new), 23, 0, str(old))
        expected = expected[::-1]
    with session() as s:
        model = Model(True, shift=1)
        if hvd.rank() in ranks:
            v1.train.warm_start(path, var_name_to_vocab_info=vocabularies)
        s.run(v1.global_variables_initializer())
        if has_vocabulary and ranks == [0]:
            with pytest.raises(ValueError, match="'users' from .* rank 1 has not"):
                s.run(hvd.broadcast_global_variables(0))
        else:
            s.run(hvd.broadcast_global_variables(0))
            assert_allclose(s.run(model.users(np.arange(23))), expected)


@on(2)
def test_unequal_steps_are_refused_by_name():
    with tf.Graph().as_default():
        _, step = build(True)
        with hvd.MonitoredTrainingSession() as s:
            step(s, 0)
            if hvd.rank() == 0:
                with pytest.raises(tf.errors.OpError, match="ShardedEmbedding.*has called join"):
                    step(s, 1)


@on(2)
def test_a_checkpoint_of_objects(tmp_path):
    def train(is_sharded, restored, steps, name):
        model = Model(is_sharded, shift=bool(restored))
        optimizer = v1.train.AdagradOptimizer(0.1)
        optimizer = hvd.DistributedOptimizer(optimizer) if is_sharded else optimizer
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        checkpoint.restore(restored)  # before the slots exist
        for i in steps:
            inputs = batch(i) if is_sharded else whole_batch(i)
            optimizer.minimize(
                lambda x=inputs: model.loss(*map(tf.constant, x)), var_list=model.weights
            )
        with hvd.saving_tables():
            return model, checkpoint.save(str(tmp_path / f"{name} {hvd.rank()}" / "model"))

    _, path = train(False, None, [0], "first")
    for i in 1, 2:
        model, path = train(True, path, [i], "sharded")
    plain, expected = train(False, None, range(3), "plain")
    assert_parts(model, *([x.numpy() for x in each.weights] for each in (model, plain)))
    for name, _ in tf.train.list_variables(expected):
        if "SLOT" in name or "/variable/" in name:
            assert_allclose(*(tf.train.load_variable(x, name) for x in (path, expected)), atol=1e-5)
    with pytest.raises(ValueError, match="saving_tables"):
        tf.train.Checkpoint(model=model).save(str(tmp_path / "alone"))
    with pytest.raises(ValueError, match="whole_tables"):
        tf.saved_model.save(model, str(tmp_path / f"export {hvd.rank()}"))
    with hvd.whole_tables():
        whole = Model(True)
    tf.train.Checkpoint(model=whole).restore(path).expect_partial()
    assert_allclose(whole.users(np.arange(23)), plain.users.variable.numpy(), atol=1e-5)
