"""Supervisor, MonitoredTrainingSession and Estimator: only the root writes, and all resume."""

import os
import warnings
from unittest import mock

import pytest
import tensorflow as tf
from harness.graphs import v1
from harness.ranks import on
from tensorflow.core.protobuf.config_pb2 import CallableOptions

import hvd_tf as hvd
from hvd_tf._core import job, topology
from test_tensorflow import uneven

HAS_ESTIMATOR = tuple(map(int, tf.__version__.split(".")[:2])) < (2, 16)


def environment():
    """Supervisor's threads need eager execution off altogether."""
    return {"GRAPH_MODE": "1"}


def counting_model():
    """A weight that starts at 100 times the rank, and grows by one in each step."""
    weight = v1.get_variable("weight", initializer=100.0 * hvd.rank())
    v1.summary.scalar("weight", weight)
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
    return weight, optimizer.minimize(-weight, v1.train.get_or_create_global_step())


def assert_only_root_wrote(folder, root):
    names = os.listdir(folder) if os.path.exists(folder) else []
    if hvd.rank() == root:
        assert "checkpoint" in names and any("tfevents" in name for name in names), names
    else:
        assert names == []


@on(1, 2, "2+1")
def test_supervisor_broadcasts_after_initializing_and_after_restoring(tmp_path):
    root, folder = hvd.size() - 1, str(tmp_path / str(hvd.rank()))  # no shared disk
    for done in (0, 3):
        with tf.Graph().as_default():
            weight, train = counting_model()
            queue = v1.FIFOQueue(1, tf.float32)
            v1.train.add_queue_runner(v1.train.QueueRunner(queue, [queue.enqueue(weight + 0)]))
            first_seen = queue.dequeue()
            options = {"init_op": None} if done and hvd.size() == 2 else {}  # restores or fails
            supervisor = hvd.Supervisor(logdir=folder, root_rank=root, save_model_secs=0, **options)
            assert isinstance(supervisor, v1.train.Supervisor)
            assert supervisor.is_chief == (hvd.rank() == root)
            with supervisor.managed_session() as s:
                assert s.run(first_seen) == 100 * root + done
                for _ in range(3):
                    s.run(train)
                supervisor.summary_computed(s, s.run(supervisor.summary_op))
                assert s.run([weight, supervisor.global_step]) == [100 * root + done + 3, done + 3]
                if supervisor.is_chief:
                    supervisor.saver.save(s, supervisor.save_path)
    assert_only_root_wrote(folder, root)


@on(2)
@pytest.mark.parametrize("inside_function", [False, True])
def test_supervisor_refuses_a_summary_that_depends_on_a_collective(tmp_path, inside_function):
    def mean():
        return hvd.allreduce(1.0, name="mean loss")

    with tf.Graph().as_default():
        counting_model()
        v1.summary.scalar("loss", 2 * (tf.function(mean) if inside_function else mean)())
        with pytest.raises(
            ValueError, match="summary 'loss' depends on the collective 'mean loss'"
        ):
            hvd.Supervisor(logdir=str(tmp_path))


@on(1, 2, "2+1")
def test_monitored_training_session(tmp_path):
    root, folder = hvd.size() - 1, str(tmp_path / str(hvd.rank()))
    for done in (0, 3):
        with tf.Graph().as_default():
            weight, train = counting_model()
            tf.identity(weight, name="now")
            hooks = [v1.train.StopAtStepHook(num_steps=3)]
            hooks.append(
                v1.train.SummarySaverHook(1, None, folder, None, None, v1.summary.merge_all())
            )
            steps = 0
            with hvd.MonitoredTrainingSession("", True, folder, hooks=hooks, root_rank=root) as s:
                assert (
                    s.run_step_fn(lambda step_context: step_context.session.run("now:0"))
                    == 100 * root + done
                )
                while not s.should_stop():
                    s.run(train)
                    steps += 1
            assert steps == 3
    assert_only_root_wrote(folder, root)


@on(2)
def test_the_hook_follows_a_new_graph():
    hook = hvd.BroadcastGlobalVariablesHook(1)
    for _ in range(2):
        with tf.Graph().as_default():
            weight, _ = counting_model()
            with v1.train.MonitoredTrainingSession(hooks=[hook]) as s:
                assert s.run(weight) == 100


@on(2, "2+1")
def test_estimator(tmp_path):
    folder, root = str(tmp_path / str(hvd.rank())), 1
    if not HAS_ESTIMATOR:
        with pytest.raises(ImportError, match="has no Estimator; 2.15 was the last"):
            hvd.run_config(model_dir=folder)
        return
    seen = []

    def model_fn(features, mode):
        weight, train = counting_model()
        with tf.control_dependencies([train]):
            record = v1.py_func(lambda value: seen.append(float(value)), [weight.read_value()], [])
        return tf.estimator.EstimatorSpec(mode, loss=weight + 0, train_op=record)

    config = hvd.run_config(model_dir=folder, root_rank=root, save_checkpoints_steps=2)
    for last in (3, 5):
        hooks = [hvd.BroadcastGlobalVariablesHook(root)]
        tf.estimator.Estimator(model_fn, config=config).train(lambda: 0, hooks, max_steps=last)
    assert seen == [101, 102, 103, 104, 105]
    assert_only_root_wrote(folder, root)


def config_on_host(local_rank, visible, cores, config=None, gpus=0, slot=None):
    """The config of one rank on an imagined host, given each rank's GPUs and cores."""
    neighbours = [topology.Neighbour(list(c), v) for c, v in zip(cores, visible)]
    count = len(neighbours)
    slot = local_rank if slot is None else slot
    host = topology.Topology(
        local_rank, [0] * count, ["node"] * count, local_rank, slot, neighbours
    )
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": visible[local_rank]}
    variables = {name: value for name, value in variables.items() if value is not None}
    with mock.patch.object(job, "_topology", host), mock.patch.dict(
        os.environ, variables, clear=True
    ), mock.patch("hvd_tf._tensorflow.compat.gpu_count", lambda: gpus):
        return hvd.session_config(config)


@pytest.mark.parametrize(
    "visible, expected",
    [
        ([None] * 3, ["0", "1", "2"]),
        (["4,5,7"] * 3, ["0", "1", "2"]),
        (["0", "1", "GPU-8f3e"], ["0", "0", "0"]),
        (["0,1", "0,1", "2, 3", "2, 3"], ["0", "1", "0", "1"]),
        (["", "-1"], ["", ""]),
    ],
)
def test_each_rank_gets_its_own_gpu(visible, expected):
    cores = [range(8)] * len(visible)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        configs = [config_on_host(rank, visible, cores, gpus=4) for rank in range(len(visible))]
    assert [config.gpu_options.visible_device_list for config in configs] == expected


def test_an_elastic_survivor_keeps_its_gpu():
    config = config_on_host(0, [None] * 2, [range(8)] * 2, gpus=4, slot=2)
    assert config.gpu_options.visible_device_list == "2"


@pytest.mark.parametrize("visible", ["0,1", None])
def test_more_ranks_than_gpus(visible):
    with pytest.warns(RuntimeWarning, match="3 ranks on node see only 2 GPUs"):
        options = config_on_host(2, [visible] * 3, [range(8)] * 3, gpus=2).gpu_options
    assert (options.visible_device_list, options.allow_growth) == ("0", True)


@pytest.mark.parametrize(
    "cores, expected",
    [([range(12)] * 4, 3), ([range(6), range(6, 12)], 6), ([range(2)] * 5, 1), ([range(4)], 0)],
)
def test_cores_are_divided(cores, expected):
    assert config_on_host(0, [None] * len(cores), cores).intra_op_parallelism_threads == expected


def test_the_users_settings_stay_and_their_config_is_not_changed():
    mine = v1.ConfigProto(intra_op_parallelism_threads=7, allow_soft_placement=True)
    mine.gpu_options.visible_device_list = "3"
    before = mine.SerializeToString()
    result = config_on_host(1, [None] * 2, [range(8)] * 2, mine, gpus=4)
    assert mine.SerializeToString() == before
    mine.inter_op_parallelism_threads = 4
    assert result == mine


@on(2)
def test_supervisor_saves_between_steps(tmp_path):
    folder = str(tmp_path / str(hvd.rank()))
    with tf.Graph().as_default():
        weights = [v1.get_variable(f"w{i}", initializer=tf.zeros([20_000])) for i in range(8)]
        queue = v1.FIFOQueue(1, tf.float32)  # its runner is always blocked, after reading a weight
        v1.train.add_queue_runner(v1.train.QueueRunner(queue, [queue.enqueue(weights[0][0] * 0)]))
        loss = -tf.reduce_sum(weights) * (1 + queue.dequeue())
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
        train = optimizer.minimize(loss, v1.train.get_or_create_global_step())
        saver = v1.train.Saver(max_to_keep=100)
        supervisor = hvd.Supervisor(logdir=folder, saver=saver, save_model_secs=0.02)
        with supervisor.managed_session() as s:
            step = s.make_callable(train)
            as_in_keras = s._make_callable_from_options(CallableOptions(target=[train.name]))
            while not hvd.broadcast_object(len(saver.last_checkpoints) >= 8):
                s.run(train)
                step()
                as_in_keras()
    steps = [int(path.rpartition("-")[2]) for path in saver.last_checkpoints]
    assert len(set(steps)) >= 8 * supervisor.is_chief
    for path, step in zip(saver.last_checkpoints, steps):
        reader = v1.train.load_checkpoint(path)
        names = reader.get_variable_to_shape_map()
        assert {x for name in names for x in reader.get_tensor(name).ravel().tolist()} == {step}


@on(2)
@pytest.mark.parametrize("helper", ["hook", "monitored", "supervisor"])
def test_a_local_variable_and_its_slots_are_not_broadcast(helper):
    with tf.Graph().as_default():
        shared, own = (v1.get_variable(x, initializer=1.0 + hvd.rank()) for x in ("shared", "own"))
        inner = v1.train.AdagradOptimizer(0.1, initial_accumulator_value=1.0 + hvd.rank())
        optimizer = hvd.DistributedOptimizer(inner)
        optimizer.register_local_var(own)
        optimizer.minimize(shared * own)
        del optimizer
        slots = [inner.get_slot(each, "accumulator") for each in (shared, own)]
        averages = v1.train.ExponentialMovingAverage(0.9)
        averages.apply([shared, own])
        slots += map(averages.average, (shared, own))
        hooks = [hvd.BroadcastGlobalVariablesHook(0)]
        start = {
            "hook": lambda: v1.train.MonitoredTrainingSession(hooks=hooks),
            "monitored": hvd.MonitoredTrainingSession,
            "supervisor": lambda: hvd.Supervisor().managed_session(),
        }
        with start[helper]() as s:
            assert s.run([shared, own, *slots]) == [1, 1 + hvd.rank()] * 3


@on(2)
@pytest.mark.parametrize(
    "helper", ["monitored", "supervisor", *["estimator"] * hasattr(tf, "estimator")]
)
def test_each_rank_resumes_its_own_local_variable(tmp_path, helper):
    def build():
        shared, own = (v1.get_variable(x, initializer=0.0) for x in ("shared", "own"))
        inner = v1.train.MomentumOptimizer(1.0, 0.5)
        optimizer = hvd.DistributedOptimizer(inner, scale_local_gradients=False)
        optimizer.register_local_var(own)
        loss = -shared - own * (hvd.rank() + 1)
        return optimizer.minimize(loss, v1.train.get_or_create_global_step()), loss, own

    def train():
        with tf.Graph().as_default():
            step, _, own = build()
            if helper == "monitored":
                start = hvd.MonitoredTrainingSession(checkpoint_dir=str(tmp_path))
            else:
                start = hvd.Supervisor(logdir=str(tmp_path), hooks=[hvd.JoinHook()])
                start = start.managed_session()
            with start as s:
                s.run(step)
                values.append(s.run(own))

    def model_fn(features, mode):
        if mode != "train":
            own = v1.get_variable("own", [])
            return tf.estimator.EstimatorSpec(mode, {"own": own[None]}, loss=tf.identity(own))
        step, loss, own = build()
        hook = v1.train.FinalOpsHook(own)
        hooks.append(hook)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step, training_hooks=[hook])

    values, hooks = [], []
    for _ in range(3):
        if helper == "estimator":
            estimator = tf.estimator.Estimator(model_fn, config=hvd.run_config(str(tmp_path)))
            estimator.train(lambda: tf.constant(0), [hvd.BroadcastGlobalVariablesHook(0)], steps=1)
            values.append(hooks[-1].final_ops_values)
            assert estimator.evaluate(lambda: tf.constant(0), steps=1)["loss"] == values[-1]
            assert next(estimator.predict(lambda: tf.constant(0)))["own"] == values[-1]
        else:
            train()
    assert values == [x * (hvd.rank() + 1) for x in (1, 2.5, 4.25)]


@on(2, "2+1")
@pytest.mark.parametrize("helper", ["plain", "monitored", "supervisor"])
@pytest.mark.parametrize("counts", [[1, 4, 2], [4, 0, 4]], ids=["root first", "root last"])
def test_the_last_checkpoint_holds_every_ranks_steps(tmp_path, helper, counts):
    counts, folder = counts[: hvd.size()], str(tmp_path / str(hvd.rank()))
    with tf.Graph().as_default():
        x, y = v1.data.make_one_shot_iterator(uneven.share(counts)).get_next()
        train = uneven.train_op(x, uneven.forward(x, y)[1])
        hooks = [hvd.JoinHook()]
        if helper == "plain":
            hooks.append(hvd.BroadcastGlobalVariablesHook(0))
            start = v1.train.MonitoredTrainingSession(checkpoint_dir=folder, hooks=hooks)
        elif helper == "monitored":
            start = hvd.MonitoredTrainingSession(checkpoint_dir=folder, hooks=hooks)
        else:
            start = hvd.Supervisor(logdir=folder, hooks=hooks).managed_session()
        with start as s:
            while True:
                s.run(train)
    if hvd.rank() == 0:
        uneven.assert_saved(folder, uneven.trained(counts))


@on(2)
def test_the_join_hook_without_an_optimizer_of_ours_and_with_a_local_variable():
    class Last(v1.train.SessionRunHook):
        def end(self, session):
            self.values = session.run(v1.global_variables())

    for has_optimizer in (False, True):
        with tf.Graph().as_default():
            shared, own = (v1.get_variable(x, initializer=0.0) for x in ("shared", "own"))
            step = shared.assign_add(hvd.allreduce(1.0, op=hvd.Sum))
            if has_optimizer:
                optimizer = hvd.DistributedOptimizer(
                    v1.train.GradientDescentOptimizer(1), op=hvd.Sum, scale_local_gradients=False
                )
                optimizer.register_local_var(own)
                step = optimizer.minimize(-shared - own)
            last = Last()
            with hvd.MonitoredTrainingSession(hooks=[last, hvd.JoinHook()]) as s:
                for _ in range(1 + 2 * hvd.rank()):
                    s.run(step)
            assert last.values == [4, has_optimizer * (1 + 2 * hvd.rank())]


@on(2)
def test_a_supervisor_does_not_join_after_an_error_and_takes_no_other_hook():
    with tf.Graph().as_default():
        counting_model()
        with pytest.raises(TypeError, match="takes no hook but hvd.JoinHook"):
            hvd.Supervisor(hooks=[v1.train.StopAtStepHook(1)])
        supervisor = hvd.Supervisor(hooks=[hvd.JoinHook()])
        error = [KeyError, KeyboardInterrupt][hvd.rank()]
        spy = mock.patch.object(hvd.JoinHook, "end")
        with spy as end, pytest.raises(error), supervisor.managed_session():
            raise error
        assert not end.called


@on("2+1")
def test_the_join_hook_keeps_the_models_of_process_sets_apart():
    sets = [hvd.add_process_set(ranks) for ranks in ([0, 1], [2])]
    with tf.Graph().as_default():
        weight = v1.get_variable("weight", initializer=0.0)
        count = v1.get_variable("count", initializer=0, trainable=False)
        plain = v1.train.GradientDescentOptimizer(1)
        optimizer = hvd.DistributedOptimizer(plain, op=hvd.Sum, process_set=sets[hvd.rank() // 2])
        step = optimizer.minimize(-weight, v1.train.get_or_create_global_step())
        step, last = [step, count.assign_add(1)], v1.train.FinalOpsHook([weight, count])
        with v1.train.MonitoredSession(hooks=[last, hvd.JoinHook()]) as s:
            for _ in range([1, 2, 5][hvd.rank()]):
                s.run(step)
    assert last.final_ops_values == ([3, 2] if hvd.rank() < 2 else [5, 5])
    for each in sets:
        hvd.remove_process_set(each)
