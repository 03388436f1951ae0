"""A sharded v1 optimizer matches one process on the whole batch, in its weights and its state."""

import functools
import gc
import re

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import control_flow, session, v1
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import hvd_tf as hvd

BATCH, STEPS = 24, 4
IMAGES, LABELS = (x[: BATCH * STEPS] for x in load_digits(return_X_y=True))
# The first three are large enough to be split, and none divides evenly.
SHAPES = {"hidden": (64, 107), "out": (107, 10), "table": (17, 107), "bias": (10,), "gain": ()}
OPTIMIZERS = {
    "adam": lambda: v1.train.AdamOptimizer(0.01, epsilon=1e-3),
    "sgd": lambda: v1.train.GradientDescentOptimizer(0.1),
    "scheduled": lambda: v1.train.MomentumOptimizer(
        v1.train.exponential_decay(0.1, v1.train.get_global_step(), 1, 0.5), 0.9, use_nesterov=True
    ),
    "adadelta": lambda: v1.train.AdadeltaOptimizer(1.0, epsilon=1e-4),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
    "adagrad_da": lambda: v1.train.AdagradDAOptimizer(0.1, v1.train.get_global_step()),
    "ftrl": lambda: v1.train.FtrlOptimizer(0.1),
    "proximal_adagrad": lambda: v1.train.ProximalAdagradOptimizer(0.1, 0.1, 1e-3),
    "proximal_sgd": lambda: v1.train.ProximalGradientDescentOptimizer(0.1, 1e-3),
    "rmsprop": lambda: v1.train.RMSPropOptimizer(0.05, momentum=0.5, centered=True),
}
adam = OPTIMIZERS["adam"]


def sharded(optimizer, **options):
    return hvd.DistributedOptimizer(optimizer, sharded=True, **options)


def plain(optimizer, **_):
    return optimizer


def initial(name):
    values = np.random.RandomState(len(name)).normal(0, 0.1, SHAPES[name])
    return values.astype(np.float64 if name == "out" else np.float32)


def loss_of(weights, rows):
    images = tf.gather(IMAGES.astype(np.float32), rows)
    hidden = tf.matmul(images / 16, weights["hidden"]) * (1 + weights["gain"])
    hidden += tf.nn.embedding_lookup(weights["table"], tf.cast(images[:, 20], tf.int32))
    logits = tf.matmul(tf.tanh(hidden), tf.cast(weights["out"], tf.float32)) + weights["bias"]
    labels = tf.gather(LABELS, rows)
    return tf.reduce_mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    )


def batch(step, wrap):
    rows = np.arange(step * BATCH, (step + 1) * BATCH, dtype=np.int32)
    return rows if wrap is plain else rows[hvd.rank() :: hvd.size()]


class Model:
    """In the default graph. `step` takes the loss and the weights, and gives what a step runs."""

    def __init__(self, step, resource=False, **variable_options):
        self.weights = {
            name: v1.get_variable(
                name, initializer=initial(name), use_resource=resource, **variable_options
            )
            for name in SHAPES
        }
        self.rows = v1.placeholder(tf.int32, [None], name="rows")
        v1.train.get_or_create_global_step()
        self.step = step(loss_of(self.weights, self.rows), self.weights)

    def train(self, s, wrap, steps=range(STEPS), passes=1):
        for step in steps:
            for part in np.split(batch(step, wrap), passes):
                s.run(self.step, {self.rows: part})


def state_of(s):
    return s.run({each.op.name: each for each in s.graph.get_collection("variables")})


def train(wrap, step, passes=1, **options):
    with session() as s:
        model = Model(lambda *args: step(wrap, *args), **options)
        s.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        model.train(s, wrap, passes=passes)
        return state_of(s)


def minimizing(make=adam, **options):
    return lambda wrap, loss, _: wrap(make(), **options).minimize(loss, v1.train.get_global_step())


@functools.lru_cache()
def plain_adam():
    return train(plain, minimizing())


def saved_in(folder):
    saved = tf.train.load_checkpoint(str(folder))
    return {name: saved.get_tensor(name) for name in sorted(saved.get_variable_to_shape_map())}


def assert_close(actual, expected, tolerance=1e-5):
    assert_array_equal(sorted(actual), sorted(expected))
    for name in expected:
        assert_allclose(actual[name], expected[name], 1e-4, tolerance, False, err_msg=name)


def assert_same_state(actual, expected, tolerance=1e-5):
    assert_close(actual, expected, tolerance)
    assert len(set(hvd.allgather_object(b"".join(x.tobytes() for x in actual.values())))) == 1
    assert np.abs(actual["hidden"] - initial("hidden")).max() > 5e-3


def assert_trains_alike(step, **options):
    assert_same_state(train(sharded, step, **options), train(plain, step, **options))


def shared_mappings(size):
    """How many pieces of shared memory of this size this rank maps."""
    gc.collect()
    with open("/proc/self/maps") as maps:
        spans = re.findall(r"^(\w+)-(\w+) .*memfd:hvd_tf", maps.read(), re.M)
    return sum(int(end, 16) - int(start, 16) == size for start, end in spans)


@on(1, 2, 3, "2+1")
@pytest.mark.parametrize("resource", [False, True])
def test_training_matches_one_process(resource):
    assert_same_state(train(sharded, minimizing(), resource=resource), plain_adam())


@on("2+2")
@pytest.mark.legs("latest")
def test_hosts_that_both_split():
    assert_same_state(train(sharded, minimizing()), plain_adam())


@on(2)
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "adam"])
@pytest.mark.legs("latest")
def test_every_rule(name):
    def step(wrap, loss, weights):  # the proximal rules take no float64
        chosen = [weights[name] for name in ("hidden", "table", "bias")]
        return wrap(OPTIMIZERS[name]()).minimize(loss, v1.train.get_global_step(), chosen)

    assert_trains_alike(step, resource=len(name) % 2 == 0)


OPTIONS = {
    "dense": lambda: dict(sparse_as_dense=True, gradient_predivide_factor=4.0),
    "groups": lambda: dict(groups=2),
    "fp16": lambda: dict(compression=hvd.Compression.fp16),
    "own compression": lambda: dict(compression=Reversing),
}


class Reversing:
    compress = staticmethod(lambda tensor: (tf.reshape(tensor, [-1])[::-1], tf.shape(tensor)))
    decompress = staticmethod(lambda tensor, shape: tf.reshape(tensor[::-1], shape))


@on(2)
@pytest.mark.parametrize("case", list(OPTIONS))
@pytest.mark.legs("latest")
def test_options(case):
    actual = train(sharded, minimizing(**OPTIONS[case]()))
    assert_same_state(actual, plain_adam(), 2e-4 if case == "fp16" else 1e-5)


@on(2)
@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.legs("latest")
def test_clipping_by_the_global_norm_and_a_constraint(resource):
    def step(wrap, loss, weights):
        optimizer = wrap(adam())
        chosen = [weights[name] for name in ("hidden", "bias", "gain")]
        grads = [grad for grad, _ in optimizer.compute_gradients(loss, chosen)]
        return optimizer.apply_gradients(zip(tf.clip_by_global_norm(grads, 0.1)[0], chosen))

    assert_trains_alike(step, resource=resource, constraint=lambda x: tf.clip_by_norm(x, 8.0))


@on(2)
@pytest.mark.legs("tf1.15", "latest")
def test_gradients_are_whole_once_any_rank_uses_them():
    def run(wrap):
        with session() as s:
            optimizer, grads = wrap(adam()), {}

            def step(loss, _):
                pairs = optimizer.compute_gradients(loss)
                grads.update((variable.op.name, grad) for grad, variable in pairs)
                return optimizer.apply_gradients(pairs)

            model = Model(step)
            s.run(v1.global_variables_initializer())
            if wrap is sharded:
                whole = grads["hidden"].op.inputs[0].op.inputs[-1]
                assert s.run([model.step, whole], {model.rows: batch(0, wrap)})[1] == 0
                with pytest.raises(ValueError, match="sharded_gradient.* may not be fed"):
                    s.run(model.step, {grads["hidden"]: initial("hidden")})
            else:
                model.train(s, wrap, [0])
            summary = [grads["hidden"]] * (hvd.rank() == 0)
            _, seen = s.run([model.step, summary], {model.rows: batch(1, wrap)})
            model.train(s, wrap, [2])
            return state_of(s), seen

    (actual, seen), (expected, wanted) = run(sharded), run(plain)
    assert_allclose(seen, wanted, atol=1e-6)
    assert_same_state(actual, expected)


@on(2)
@pytest.mark.parametrize("version, resource, split", [(1, False, True), (2, True, False)])
@pytest.mark.legs("latest")
def test_accumulation(version, resource, split):
    def step(wrap, loss, _):
        options = dict(backward_passes_per_step=3, average_aggregated_gradients=True)
        optimizer = wrap(adam(), sparse_as_dense=True, **options)
        if split:
            return optimizer.apply_gradients(optimizer.compute_gradients(loss))
        return optimizer.minimize(loss)

    with control_flow(version):
        actual = train(sharded, step, 3, resource=resource)
    actual = {name.replace("cond/", ""): value for name, value in actual.items()}
    assert_same_state(actual, train(plain, step))


@on(2)
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.legs("latest")
def test_all_ranks_skip_a_step_that_overflows_in_one_share(is_inside):
    def step(wrap, loss, weights):
        scaler = v1.train.experimental.MixedPrecisionLossScaleOptimizer
        optimizer = (
            wrap(scaler(adam(), "dynamic")) if is_inside else scaler(wrap(adam()), "dynamic")
        )
        is_first = tf.equal(tf.reduce_min(v1.get_default_graph().get_tensor_by_name("rows:0")), 24)
        loss += weights["hidden"][-1, -1] * tf.where(is_first, 1e38, 0.0)
        return optimizer.minimize(loss, v1.train.get_global_step(), [weights["hidden"]])

    actual = train(sharded, step, resource=True)
    assert actual["global_step"] == STEPS - 1
    assert_same_state(actual, train(plain, step, resource=True))


@on(2)
@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.legs("latest")
def test_two_optimizers_on_one_model(resource):
    def step(wrap, loss, _):
        first, second = wrap(adam()), wrap(OPTIMIZERS["adagrad"]())
        pairs = first.compute_gradients(loss)
        with tf.control_dependencies([tf.group([grad for grad, _ in pairs])]):
            earlier = first.apply_gradients(pairs)
        with tf.control_dependencies([earlier]):
            return second.apply_gradients(pairs)

    assert_trains_alike(step, resource=resource)


@on(2)
@pytest.mark.legs("tf1.15")
def test_a_local_variable_and_gradients_that_are_fed():
    with session() as s:
        shared, own = (v1.Variable(np.zeros(2000, "f"), name=name) for name in ("shared", "own"))
        optimizer = sharded(v1.train.MomentumOptimizer(1.0, 0.5), scale_local_gradients=False)
        optimizer.register_local_var(own)
        pairs = optimizer.compute_gradients(tf.reduce_sum(shared + own) * (hvd.rank() + 1))
        fed = [v1.placeholder(tf.float32) for _ in pairs]
        step = optimizer.apply_gradients(zip(fed, [shared, own]))
        s.run(v1.global_variables_initializer())
        feeds = dict(zip(fed, s.run([grad for grad, _ in pairs])))
        # A rank that ran ahead would change the state while the other reads it.
        for count in range(1, 20):
            s.run(step, feeds)
            momentum = s.run(optimizer.get_slot(shared, "momentum"))
            assert_array_equal(momentum, 1.5 * (2 - 0.5 ** (count - 1)))
        momentum = s.run(optimizer.get_slot(own, "momentum"))
        assert_array_equal(momentum, (hvd.rank() + 1) * (2 - 0.5**18))
        with pytest.raises(
            tf.errors.InvalidArgumentError, match=r"\[2000\], but the update.*\[3\]"
        ):
            s.run(step, {**feeds, fed[0]: np.ones(3)})


@on(2, "2+1")
@pytest.mark.legs("tf1.15")
def test_checkpoints_pass_between_plain_and_sharded_runs(tmp_path):
    def resume(wrap, step):
        with session() as s:
            model = Model(lambda *args: minimizing()(wrap, *args))
            saver = v1.train.Saver()
            s.run(v1.global_variables_initializer())
            model.train(s, wrap, [0])  # a restore must replace state that is shared already
            if step > 1:
                saver.restore(s, str(tmp_path / str(step - 1)))
            model.train(s, wrap, [step])
            if hvd.rank() == 0:
                saver.save(s, str(tmp_path / str(step)))
            hvd.allgather_object("saved")
            return state_of(s)

    states = [resume(wrap, step) for step, wrap in enumerate([sharded, plain, sharded], 1)]
    assert_same_state(states[-1], plain_adam())


@on(2)
@pytest.mark.legs("latest")
def test_a_monitored_session_saves_on_rank_0(tmp_path):
    for steps in ([0, 1], [2, 3]):
        with tf.Graph().as_default():
            model = Model(lambda *args: minimizing()(sharded, *args))
            with hvd.MonitoredTrainingSession(checkpoint_dir=str(tmp_path)) as s:
                model.train(s, sharded, steps)
        hvd.allgather_object("saved")
    assert_same_state(saved_in(tmp_path), plain_adam())


@on(2)
@pytest.mark.legs("tf2.15")
def test_a_supervisor_and_an_estimator(tmp_path):
    expected = plain_adam()
    with tf.Graph().as_default():
        model = Model(lambda *args: minimizing()(sharded, *args))
        with hvd.Supervisor().managed_session() as s:
            model.train(s, sharded)
            assert_same_state(state_of(s), expected)
    if not hasattr(tf, "estimator"):
        return

    def model_fn(features, mode):
        weights = {name: v1.get_variable(name, initializer=initial(name)) for name in SHAPES}
        loss, optimizer = loss_of(weights, features), sharded(adam())
        pairs = optimizer.compute_gradients(loss)
        step = optimizer.apply_gradients(pairs, v1.train.get_global_step())
        v1.summary.histogram("gradient", pairs[0][0])  # which rank 0 alone fetches
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    estimator = tf.estimator.Estimator(model_fn, config=hvd.run_config(model_dir=str(tmp_path)))
    for steps in ([0, 1], [2, 3]):
        rows = np.stack([batch(step, sharded) for step in steps])
        hooks = [hvd.BroadcastGlobalVariablesHook(0)]
        estimator.train(lambda rows=rows: tf.data.Dataset.from_tensor_slices(rows), hooks, 2)
        hvd.allgather_object("saved")
    assert_same_state(saved_in(tmp_path), expected)


@on(2)
@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.legs("latest")
def test_a_stored_graph_runs_at_another_size_or_stripped(in_function):
    def step(loss, _):
        optimizer = sharded(adam())
        pairs = optimizer.compute_gradients(loss)

        def apply():
            with tf.control_dependencies([optimizer.apply_gradients(pairs)]):
                return tf.constant(0)

        return tf.identity(
            tf.function(apply, autograph=False)() if in_function else apply(), "step"
        )

    with tf.Graph().as_default():
        Model(step, resource=in_function)
        stored = v1.train.export_meta_graph()
    stripped = hvd.strip_collectives(stored)
    assert 'op: "HvdTf' not in str(stripped)
    alone = hvd.add_process_set([0])
    functions = stored.graph_def.library.function
    for node in [*stored.graph_def.node, *(node for each in functions for node in each.node_def)]:
        if "process_set" in node.attr:
            node.attr["process_set"].i = alone.process_set_id
    expected = train(plain, lambda _, loss, __: adam().minimize(loss))
    for graph in [stripped, stored][: 1 + alone.included()]:
        with session() as s:
            v1.train.import_meta_graph(graph)
            s.run(v1.global_variables_initializer())
            for i in range(STEPS):
                s.run("step", {"rows:0": batch(i, plain)})
            assert_close(state_of(s), expected)
    hvd.remove_process_set(alone)


@on(2)
@pytest.mark.parametrize("how", ["eager", "function", "two steps in a function", "apart"])
@pytest.mark.legs("latest")
def test_eager_programs(how):
    def run(wrap):
        weights = {name: tf.Variable(initial(name)) for name in SHAPES}
        inner = adam()
        optimizer, listed = wrap(inner), list(weights.values())

        def step(*batches):
            for rows in batches:
                loss = lambda rows=rows: loss_of(weights, rows)  # noqa: E731
                if how == "apart":
                    optimizer.apply_gradients(optimizer.compute_gradients(loss, listed))
                else:
                    optimizer.minimize(loss, var_list=listed)
            return weights["hidden"].read_value(), inner.get_slot(weights["hidden"], "m") + 0

        take = tf.function(step, autograph=False) if "function" in how else step
        batches = [tf.constant(batch(i, wrap)) for i in range(STEPS)]
        parts = [batches[:2], batches[2:]] if "two" in how else [[rows] for rows in batches]
        state = {}
        for i, part in enumerate(parts):
            state[f"weight {i}"], state[f"moment {i}"] = take(*part)
            # Later steps must leave these as they are.
            state[f"read {i}"] = inner.get_slot(weights["hidden"], "v").read_value()
        return {name: value.numpy() for name, value in {**weights, **state}.items()}

    assert_same_state(run(sharded), run(plain))


@on(2)
@pytest.mark.legs("tf1.15", "latest")
def test_the_host_keeps_one_copy_of_the_state_until_the_session_ends():
    count = 37 * 2**13
    with session() as s:
        weight = v1.Variable(tf.ones([count]))
        optimizer = sharded(adam())
        step = optimizer.minimize(tf.reduce_sum(weight * weight))
        moment = optimizer.get_slot(weight, "m")
        assert len(v1.global_variables()) == len(optimizer.variables()) + 1 == 5
        assert not v1.local_variables()
        for _ in range(2):
            s.run(v1.global_variables_initializer())
            s.run(step)
            assert shared_mappings(2 * 4 * count) == 1
        if hvd.rank() == 1:
            s.run(moment.assign_add(tf.ones([count])))
        hvd.allgather_object("assigned")
        assert_allclose(s.run(moment), 0.2 + hvd.rank(), rtol=1e-6)
    del s
    assert shared_mappings(2 * 4 * count) == 0


@on(3)
def test_ranks_that_train_on_in_other_process_sets():
    with session() as s:
        first = hvd.add_process_set([0, 1])
        set_id = first.process_set_id
        weight = v1.Variable(np.zeros(2000, "f"))
        optimizer = sharded(v1.train.MomentumOptimizer(1.0, 0.5), process_set=first)
        step = optimizer.minimize(tf.reduce_sum(weight) * (hvd.rank() + 1))
        s.run(v1.global_variables_initializer())
        s.run(step)
        hvd.remove_process_set(first)
        # The graph keeps the id, which now means rank 0 alone.
        alone = hvd.add_process_set([0])
        assert alone.process_set_id == set_id
        if hvd.rank() == 0:
            s.run(step)
        hvd.allgather_object("stepped")
        hvd.remove_process_set(alone)
        assert_array_equal(s.run(optimizer.variables()[0]), [1.75, 1.5, 3][hvd.rank()])


@on(2)
@pytest.mark.legs("latest")
def test_a_join_is_refused_before_anything_changes():
    weight, optimizer = tf.Variable(np.ones(2000, "f")), sharded(adam())
    optimizer.minimize(lambda: tf.reduce_sum(weight), var_list=[weight])
    before = weight.numpy()
    if hvd.rank() == 1:
        with pytest.raises(tf.errors.FailedPreconditionError, match="rank 0 has called join"):
            optimizer.minimize(lambda: tf.reduce_sum(weight), var_list=[weight])
    hvd.join()
    assert_array_equal(weight.numpy(), before)


class Normalized(v1.train.MomentumOptimizer):
    def _resource_apply_dense(self, grad, var):
        return super()._resource_apply_dense(grad / tf.norm(grad), var)


class WithDefaults(v1.train.AdamOptimizer):
    def __init__(self):
        super().__init__(0.01, epsilon=1e-3)

    def describe(self):
        return "Adam"


@on(2)
@pytest.mark.legs("latest")
def test_refusals():
    with pytest.raises(ValueError, match=r"cannot split .*\.Normalized.*AdamOptimizer"):
        sharded(Normalized(0.1, 0.9))
    with pytest.raises(ValueError, match="sharded=True needs op=Average or op=Sum, not Adasum"):
        sharded(adam(), op=hvd.Adasum)
    assert_same_state(train(sharded, minimizing(WithDefaults)), plain_adam())
    with tf.Graph().as_default():
        table, optimizer = v1.Variable(initial("table"), name="table"), sharded(adam())
        optimizer.minimize(tf.reduce_sum(table))
        with pytest.raises(ValueError, match="'table' is sparse, but its state has been sharded"):
            optimizer.minimize(tf.reduce_sum(tf.gather(table, [0])))
