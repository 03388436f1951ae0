"""Collectives in functions that XLA compiles, against NumPy and against the same outside XLA."""

import json
import random
import re

import numpy as np
import pytest
import tensorflow as tf
from harness import build, reference
from harness.graphs import control_flow, everyones, rank_sum, session, to_array, to_tensor, v1
from harness.launch import TESTS, Launch, run
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd

JOBS = TESTS / "programs" / "xla_jobs.py"
needs_xla = pytest.mark.skipif(tf.__version__ < "2", reason="1.15 has no jit_compile")


def compiled(function, **options):
    return tf.function(function, jit_compile=True, autograph=False, **options)


def uncompiled(function):
    return tf.function(function, autograph=False)


def own_order(items):
    return random.Random(hvd.rank()).sample(list(items), len(items))


def total(tensor, name=None, **options):
    return hvd.allreduce(tensor, op=hvd.Sum, name=name, **options)


def mine(*shape):
    return tf.constant(everyones(1, shape)[hvd.rank()])


def assert_same(actual, expected):
    for first, second in zip(*map(tf.nest.flatten, (actual, expected))):
        assert first.shape == second.shape
        assert_allclose(first, second, rtol=1e-5, atol=1e-6)
    tf.nest.assert_same_structure(actual, expected)


@needs_xla
@on(1, 2)
def test_every_collective_and_dtype():
    size, rank = hvd.size(), hvd.rank()
    arrays = {dtype: everyones(0, (2 * size, 3), dtype) for dtype in reference.DTYPES}

    @compiled
    def step(tensors):
        results = {}
        for dtype, x in tensors.items():
            op = reference.reductions_for(dtype)[1]
            results[dtype] = [hvd.allreduce(x, op=op), hvd.broadcast(x, size - 1)]
            results[dtype] += [hvd.allgather(x), hvd.alltoall(x)]
            if dtype != "bool":
                results[dtype].append(hvd.reducescatter(x[1:], op=op))
        return results

    tensors = {dtype: to_tensor(each[rank]) for dtype, each in arrays.items()}
    for dtype, results in step(tensors).items():
        given = arrays[dtype]
        reduced = reference.reduced(given, reference.reductions_for(dtype)[1])
        expected = [reduced, given[-1], np.vstack(given)]
        expected.append(np.vstack([np.split(each, size)[rank] for each in given]))
        expected.append(np.array_split(reduced[1:], size)[rank])
        for result, answer in zip(results, expected):
            reference.assert_matches(to_array(result), answer)
    assert "hvd_tf_stage" in step.experimental_get_compiler_ir(tensors)("hlo")


@needs_xla
@on(2)
def test_options_groups_and_queries():
    def step(x):
        slices = hvd.allreduce(tf.IndexedSlices(x, tf.range(4) + hvd.rank_op()))
        scales = dict(prescale_factor=0.1, postscale_factor=3)
        results = [
            hvd.grouped_allreduce([x, tf.cast(x[0, 0], tf.int64), x[:0]], op=hvd.Max),
            hvd.allreduce(x / 3, compression=hvd.Compression.fp16, name="é 1:\0 #2", **scales),
            hvd.allreduce(x, op=hvd.Adasum),
            hvd.grouped_allgather([x, x[:1]]),
            hvd.alltoall(x, [2, 2]),
            [slices.values, slices.indices],
            tf.ones([hvd.size_op()]) * tf.cast(hvd.local_rank_op(), tf.float32),
        ]
        hvd.barrier()
        return results

    assert_same(compiled(step)(mine(4, 3)), uncompiled(step)(mine(4, 3)))


def every_gradient(x):
    results = [hvd.allreduce(x * x, op=op) for op in (hvd.Average, hvd.Max, hvd.Product)]
    results += [hvd.broadcast(x, 1), hvd.allgather(x), hvd.alltoall(x), hvd.reducescatter(x[1:])]
    rows = tf.concat(results, 0)
    return tf.reduce_sum(rows * rows * everyones(2, rows.shape)[hvd.rank()])


def in_a_loop(x):
    def body(i, y):
        y = tf.cond(i % 2 == 0, lambda: hvd.allreduce(tf.sin(y)), lambda: y * 2)
        return i + 1, y + hvd.reducescatter(tf.sin(hvd.allgather(y)))

    return tf.reduce_sum(tf.while_loop(lambda i, y: i < 3, body, (0, x), maximum_iterations=3)[1])


def with_gradient(function):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = function(x)
        return loss, tape.gradient(loss, x)

    return step


@needs_xla
@on(2)
@pytest.mark.parametrize("name", ["every_gradient", "in_a_loop"])
def test_gradients_inside_and_outside_the_function(name):
    function, x = globals()[name], mine(6, 2)
    expected = with_gradient(function)(x)
    assert_same(compiled(with_gradient(uncompiled(function)))(x), expected)
    if function is every_gradient:  # TensorFlow cannot hand a compiled loop's history to a tape
        assert_same(with_gradient(compiled(function))(x), expected)


@needs_xla
@on(2)
def test_a_tape_after_broadcasting_the_variables():
    weights = [tf.Variable(mine(3), name=name) for name in "ab"]

    @compiled
    def step(x):
        hvd.broadcast_variables(weights, 0)
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_sum(x * weights[0] * weights[1])
        return tape.gradient(loss, weights)

    root = everyones(1, (3,))[0]
    assert_array_equal(step(tf.constant(1.0 + 2 * hvd.rank())), [2 * root] * 2)
    assert_array_equal(weights, [root] * 2)


@needs_xla
@on(2, 3)
def test_forty_allreduces_in_each_ranks_own_order():
    @compiled
    def step(x):
        results = {i: total(tf.fill([100 * i + 1], x * i), f"t{i}") for i in own_order(range(40))}
        return tf.stack([results[i][-1] for i in range(40)])

    for n in range(200):
        sums = step(tf.constant(n + hvd.rank(), tf.float32))
        assert_array_equal(sums, np.arange(40) * (n * hvd.size() + rank_sum()))


@needs_xla
@on(2, 3)
def test_chains_loops_and_branches_in_each_ranks_own_order():
    one, stored = tf.Variable(1.0), tf.Variable(0.0)

    def chain(x, name, length):
        for link in range(length):
            x = total(x, f"{name} {link}")
        return x

    def loop(x):
        def body(i, y):
            return i + 1, total(y * one, "loop")

        return tf.while_loop(lambda i, y: i < 2, body, [0, x])[1]

    def only_in_the_test(x):
        def goes_on(y):
            return hvd.allreduce(y, op=hvd.Min, name="test") < 5

        return tf.while_loop(goes_on, lambda y: [y + 1], [x])[0]

    def case(x):
        return tf.switch_case(tf.cast(x, tf.int32), [lambda: x, lambda: total(x, "case")])

    def through_a_variable(x):
        stored.assign(total(x, "written"))
        return total(stored.read_value(), "read")

    size = hvd.size()
    parts = [(lambda x, n=n: chain(x, f"chain {n}", n), size**n) for n in (1, 2, 3, 4)]
    parts += [(loop, size**2), (only_in_the_test, 5), (through_a_variable, size**2)]
    parts.append((lambda x: tf.cond(x > 0, lambda: total(x, "branch"), lambda: x), size))
    parts += [(case, size), (uncompiled(lambda x: total(x, "call")), size)]

    @compiled
    def step(x):
        return {i: parts[i][0](x) for i in own_order(range(len(parts)))}

    for _ in range(20):
        assert step(tf.constant(1.0)) == {i: answer for i, (_, answer) in enumerate(parts)}


@needs_xla
@on(2)
def test_unnamed_calls_may_depend_on_each_other_on_one_rank_only():
    @compiled
    def step(x):
        deep = total(total(x))
        return total(hvd.broadcast(deep if hvd.rank() == 0 else x, 0)) + deep

    assert step(tf.constant(1.0)) == 12


@needs_xla
@on(3)
def test_process_sets():
    pairs = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    own = [pair for pair in pairs if pair.included()]

    @compiled
    def step(x):
        rows = {p.ranks[0] + p.ranks[1]: hvd.allgather(x, process_set=p) for p in own_order(own)}
        deep = total(total(x, process_set=pairs[0]), process_set=pairs[0]) if pairs[0] in own else x
        return rows, total(deep), total(total(x))

    rows, deep, other = step(tf.constant([hvd.rank()]))
    assert {n: x.numpy().tolist() for n, x in rows.items()} == {sum(p.ranks): p.ranks for p in own}
    assert (deep, other) == (6, 9)
    if pairs[0] not in own:
        with pytest.raises(tf.errors.InvalidArgumentError, match="process set"):
            compiled(lambda: total(1.0, process_set=pairs[0]))()
    for pair in pairs:
        hvd.remove_process_set(pair)


@needs_xla
@on(2)
def test_no_call_is_dropped_merged_or_repeated():
    """Rank 1 runs without XLA, so each of rank 0's calls must happen once, under the usual key."""
    style = [compiled, uncompiled][hvd.rank()]
    twice = uncompiled(lambda x: total(x, "twice"))
    twice(tf.constant(1))  # so that it is traced outside XLA
    inner = style(lambda x: total(x, "inner"))

    @style
    def step():
        total(1.0, "unused")
        shared = total(tf.ones([4]), "shared")
        (x,) = tf.while_loop(lambda i: i < 5, lambda i: [i + total(1, "invariant")], [0])
        x = twice(x) + twice(x)
        return inner(x) + inner(x), shared * 2, shared + 1

    for _ in range(3):
        assert step()[0] == 6 * 4 * 4


@needs_xla
@on(2)
def test_one_rank_traces_again():
    step = compiled(lambda x, _: hvd.broadcast(total(total(x)), 1, name="b"))
    for call in range(3):
        assert step(tf.constant(call), call * hvd.rank()) == 4 * call


@needs_xla
@on(2)
def test_compiled_functions_in_a_session_with_one_thread():
    with session(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1) as s:
        values = [tf.Variable(float(i)) for i in range(8)]
        parts = [compiled(lambda i=i: total(total(values[i], f"a{i}"), f"b{i}")) for i in range(8)]
        results = uncompiled(lambda: {i: parts[i]() for i in own_order(range(8))})()
        s.run([value.initializer for value in values])
        for _ in range(10):
            assert s.run(results) == {i: 4 * i for i in range(8)}
        with pytest.raises(tf.errors.FailedPreconditionError, match="rank 0 has shape"):
            s.run(compiled(lambda: total(tf.ones([hvd.rank()]), "odd"))())


@needs_xla
@on(2)
def test_a_loop_outside_the_compiled_function():
    part = compiled(lambda i: total(i, "part"))

    def loop():
        return tf.map_fn(part, tf.range(50), parallel_iterations=10)

    assert_array_equal(uncompiled(loop)(), 2 * np.arange(50))
    for version in (1, 2):  # in a v1 graph, the iterations could overlap
        refused = pytest.raises(ValueError, match="allreduce 'part': the loop that calls it")
        with tf.Graph().as_default(), control_flow(version), refused:
            loop()


@needs_xla
@on(2)
def test_a_saved_model_runs_on_other_ranks_and_can_be_stripped(tmp_path):
    def twice(x):
        return tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, total(y)), [0, x])[1]

    module, signature = tf.Module(), [tf.TensorSpec([2])]
    module.sums = compiled(lambda x: hvd.broadcast(twice(x), 0), input_signature=signature)
    module.rank = compiled(lambda x: tf.cast(hvd.rank_op(), x.dtype), input_signature=signature)
    if hvd.rank() == 0:
        tf.saved_model.save(module, str(tmp_path / "saved"))
    hvd.barrier()
    loaded, x = tf.saved_model.load(str(tmp_path / "saved")), tf.ones([2])
    assert_array_equal(loaded.sums(x), [4, 4])
    assert_array_equal(compiled(lambda x: total(loaded.sums(x) + loaded.sums(x)))(x), [16, 16])
    unused = uncompiled(lambda x: [loaded.sums(x), loaded.sums(x), x][2])
    unused(x) if hvd.rank() == 0 else [module.sums(x), module.sums(x)]
    if hvd.rank() == 0:
        from hvd_tf._tensorflow.export import saved_files

        assert loaded.rank(x) == 0
        saved_files.strip(tmp_path / "saved", tmp_path / "plain")
        text = (tmp_path / "plain" / "saved_model.pb").read_bytes()
        assert b"HvdTfAllreduce" not in text and b"hvd_tf_stage" not in text
        assert_array_equal(tf.saved_model.load(str(tmp_path / "plain")).sums(x), [1, 1])
    else:
        with pytest.raises(tf.errors.FailedPreconditionError, match="rank of 0, but here it is 1"):
            loaded.rank(x)


@needs_xla
@on(2)
def test_errors_are_those_outside_xla_and_change_nothing():
    weight = tf.Variable(1.0)
    faults = [
        lambda: total(tf.ones([2 + hvd.rank()]), "w"),
        lambda: hvd.allreduce(1.0, op=[hvd.Sum, hvd.Max][hvd.rank()], name="w"),
        lambda: hvd.broadcast(1.0, 7, name="w"),
        lambda: hvd.alltoall(tf.ones([3]), name="w"),
    ]
    for fault in faults:
        with pytest.raises(tf.errors.OpError) as outside:
            fault()

        def step(fault=fault):
            total(1.0, f"only on rank {hvd.rank()}")  # must be withdrawn
            weight.assign_add(tf.reduce_sum(fault()))

        with pytest.raises(outside.type) as inside:
            compiled(step)()
        assert re.search(r"\w+ 'w': [^\[]+", outside.value.message)[0] in inside.value.message
        assert "hvd_tf status" not in inside.value.message
    with pytest.raises(tf.errors.FailedPreconditionError, match="rank 0 has 'rows fixed by XLA"):
        compiled(hvd.allgather)(tf.ones([1 + hvd.rank()]))
    assert compiled(lambda: total(weight))() == 2


REFUSED = {
    "the send 'm'": lambda x: hvd.send(x, 0, name="m"),
    "the recv 'm'": lambda x: hvd.recv([1], tf.float32, 0, name="m"),
    "the join": lambda x: hvd.join(),
    "the broadcast 's': it has no strings": lambda x: hvd.broadcast("text", 0, name="s"),
    "the allgather 'd': shape (None,)": lambda x: hvd.allgather(x[x > 0], name="d"),
    "the alltoall 'u': with unequal splits": lambda x: hvd.alltoall(x, [1, 3], name="u"),
}


@needs_xla
@on(2)
def test_what_xla_cannot_express_is_refused_while_tracing():
    x = tf.ones([4])
    for words, function in REFUSED.items():
        traced_before = uncompiled(function).get_concrete_function(x)
        for body in (function, lambda x, inner=traced_before: inner(x)):
            with pytest.raises(ValueError, match=f"XLA cannot compile {re.escape(words)}"):
                compiled(body).get_concrete_function(x)
    with pytest.raises(ValueError, match="XLA cannot compile check_replicas"):
        compiled(lambda x: hvd.check_replicas([tf.Variable(0.0)]))(x)


@needs_xla
@on(2)
def test_a_wrong_static_shape_is_an_error():
    @compiled
    def step(x):
        x = tf.identity(x)
        x.set_shape([1000])
        return total(x)

    with pytest.raises(tf.errors.InvalidArgumentError, match="1000"):
        step.get_concrete_function(tf.TensorSpec([None]))(tf.ones([3]))


@needs_xla
@pytest.mark.legs("latest")
def test_a_stall_a_lost_peer_and_the_timeline(tmp_path):
    env = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "0.5", "HOROVOD_TIMELINE": str(tmp_path / "trace")}
    with Launch(2, [JOBS, "stalls_and_leaves", tmp_path / "leave"], env=env) as job:
        job.wait_for("for allreduce 'late' (built at xla_jobs.py:")
        (tmp_path / "leave").touch()
        assert job.wait() == 0, job.output
        assert re.search("UnknownError.*Horovod has been shut down: rank 1 ", job.output, re.S)
    events = [each.get("args", {}) for each in json.loads((tmp_path / "trace").read_text())]
    calls = [(each["tensor"], each["rank"]) for each in events if "tensor" in each]
    assert sorted(calls) == [("early", 0), ("early", 1)]


@needs_xla
@pytest.mark.legs("latest")
def test_on_a_gpu_over_the_doubles():
    output = run(2, [JOBS.with_name("gpu_xla_doubles.py")], env=build.with_doubles())
    assert output.count("the host never waited for a GPU") == 2


@pytest.mark.legs("tf1.15")
def test_auto_clustering():
    env = {"TF_XLA_FLAGS": "--tf_xla_cpu_global_jit --tf_xla_min_cluster_size=1"}
    assert run(2, [JOBS, "trains_in_clusters"], env=env).count("the weights are right") == 2


@pytest.mark.skipif(tf.__version__ >= "2", reason="the others can compile it")
@on(2)
def test_tensorflow_1_refuses_a_compiled_function():
    with pytest.raises(tf.errors.InvalidArgumentError, match="allreduce_in_total: unsupported op"):
        tf.function(total, experimental_compile=True)(tf.constant(1.0))


@on(2)
@pytest.mark.parametrize("returns_tensors", [False, True])
def test_a_training_step_inside_xla_experimental_compile(returns_tensors):
    batches = everyones(1, [3, 2], "float64")
    with session() as s:
        x = v1.placeholder(tf.float64, [None, 2])
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.5))

        def step(x):
            weight = v1.get_variable("weight", initializer=lambda: tf.ones([2], tf.float64))
            loss = tf.reduce_mean(tf.square(x * weight))
            mean = tf.cond(loss >= 0, lambda: hvd.allreduce(loss), lambda: loss)
            with tf.control_dependencies([mean]):
                train = optimizer.minimize(loss)
            return (mean, hvd.allgather(x[: 1 + hvd.rank()]), train) if returns_tensors else train

        outputs = tf.xla.experimental.compile(step, [x])
        (alone,) = tf.xla.experimental.compile(lambda x: 2 * x, [x])
        assert "_xla_compile_id" in alone.op.inputs[0].op.inputs[0].op.node_def.attr
        s.run(v1.global_variables_initializer())
        expected, whole = np.ones(2), np.concatenate(batches)
        for _ in range(3):
            record = v1.RunMetadata()
            options = v1.RunOptions(output_partition_graphs=True)
            results = s.run(outputs, {x: batches[hvd.rank()]}, options, record)
            if returns_tensors:
                assert_allclose(results[0], np.mean((whole * expected) ** 2))
                assert_array_equal(results[1], [*batches[0][:1], *batches[1][:2]])
            expected = expected - 0.5 * np.mean(whole**2, 0) * expected
        assert_allclose(s.run(v1.trainable_variables()[0]), expected)
        assert "_XlaRun" in {node.op for graph in record.partition_graphs for node in graph.node}
        assert_array_equal(s.run(alone, {x: whole}), 2 * whole)


@on(2)
def test_xla_experimental_compile_in_an_eager_program():
    (result,) = tf.xla.experimental.compile(lambda x: 2 * total(x + hvd.rank()), [tf.ones([2])])
    assert_array_equal(result, [6, 6])


@needs_xla
@on("2+1")
def test_large_allreduces_leave_before_their_stage_between_hosts():
    def chain(value):
        links = [value]
        for _ in range(3):
            links.append(links[-1] + 1)
        return [total(each, f"link {i}") for i, each in own_order([*enumerate(links)])]

    def in_a_loop(value):
        def body(i, sums):
            return i + 1, sums + tf.add_n(chain(value + tf.cast(i, tf.float32)))

        return tf.while_loop(lambda i, _: i < 3, body, [0, tf.zeros_like(value)])[1]

    value = tf.fill([1 << 15], float(hvd.rank()))
    posts = compiled(chain).experimental_get_compiler_ir(value)("hlo").count('"hvd_tf_post"')
    assert posts == 3
    expected = sum(rank_sum() + hvd.size() * (i + k) for i in range(3) for k in range(4))
    assert_array_equal(compiled(in_a_loop)(value), np.full(1 << 15, expected))
    with pytest.raises(tf.errors.FailedPreconditionError, match="link . *.*shape"):
        compiled(chain)(tf.zeros([(1 << 15) + hvd.rank()]))
    assert_array_equal(compiled(in_a_loop)(value), np.full(1 << 15, expected))
