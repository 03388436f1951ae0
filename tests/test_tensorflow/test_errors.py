"""Bad input gets an error that names it, and the job stays usable."""

import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import tensorflow as tf
from harness.graphs import session, v1
from harness.ranks import on

import hvd_tf as hvd


def odd(usual, unusual):
    return unusual if hvd.rank() == hvd.size() - 1 else usual


def assert_usable():
    assert hvd.allreduce(1, op=hvd.Sum).numpy() == hvd.size()


def slices():
    return tf.IndexedSlices(tf.ones([1, 2]), tf.constant([0]))


MISMATCHES = {
    "shape": (
        lambda: hvd.allreduce(tf.ones(odd([64, 10], [32, 10])), name="w"),
        ("shape [64, 10]", "shape [32, 10]"),
    ),
    "shape of equal size": (
        lambda: hvd.broadcast(tf.ones(odd([2, 3], [3, 2])), 0, name="w"),
        ("shape [2, 3]", "shape [3, 2]"),
    ),
    "trailing shape": (
        lambda: hvd.allgather(tf.ones(odd([2, 3], [2, 4])), name="w"),
        ("shape [*, 3]", "shape [*, 4]"),
    ),
    "dtype": (
        lambda: hvd.allreduce(odd(1.0, 1), name="w"),
        ("dtype float32", "dtype int32"),
    ),
    "op": (
        lambda: hvd.allreduce(1.0, op=odd(hvd.Sum, hvd.Max), name="w"),
        ("op Sum", "op Max"),
    ),
    "root": (lambda: hvd.broadcast(1.0, odd(0, 1), name="w"), ("root_rank 0", "root_rank 1")),
    "scale": (
        lambda: hvd.allreduce(1.0, prescale_factor=odd(1.0, 0.5), name="w"),
        ("prescale_factor 1", "prescale_factor 0.5"),
    ),
    "compression": (
        lambda: hvd.allreduce(
            1.0, compression=odd(hvd.Compression.none, hvd.Compression.fp16), name="w"
        ),
        ("compression none", "compression float16"),
    ),
    "collective": (
        lambda: odd(hvd.allreduce, hvd.allgather)([1.0], name="w"),
        ("collective allreduce", "collective allgather"),
    ),
    "sparsity": (
        lambda: hvd.allreduce(odd(tf.ones([1, 2]), slices()), name="w"),
        ("collective allreduce", "collective allgather"),
    ),
    "group size": (
        lambda: hvd.grouped_allreduce(odd([1.0], [1.0, 2.0]), name="w"),
        ("a group of 1", "a group of 2"),
    ),
    "group member": (
        lambda: hvd.grouped_allreduce([1.0, odd(1.0, [1.0])], name="w"),
        ("shape [] at position 1", "shape [1] at position 1"),
    ),
}


@on(2, 4, "2+1")
@pytest.mark.parametrize("what", list(MISMATCHES))
def test_ranks_that_disagree(what):
    build, (first, last) = MISMATCHES[what]
    with session() as s, pytest.raises(tf.errors.FailedPreconditionError) as caught:
        s.run(build())
    assert f"'w': rank 0 has {first} but rank {hvd.size() - 1} has {last}." in caught.value.message
    assert_usable()


@on(2, 3, "2+1")
def test_the_rest_of_a_mismatched_step_never_reaches_the_next():
    with session() as s:
        step, width = v1.placeholder(tf.int32, []), v1.placeholder(tf.int32, [])
        checked = hvd.allreduce(tf.ones([width]))
        # Rank 0 alone cannot ask for these in a step that fails.
        with tf.control_dependencies([checked] if hvd.rank() == 0 else []):
            others = [hvd.allreduce(step, op=hvd.Sum) for _ in range(20)]
        for i in range(50):
            with pytest.raises(tf.errors.FailedPreconditionError):
                s.run([checked, others], {step: -1000, width: odd(1, 2)})
            assert s.run([checked, others], {step: i, width: 1})[1] == [i * hvd.size()] * 20


@on(2, "1+1", "2+1")
@pytest.mark.parametrize("cause", ["timeout", "another op"])
def test_an_abandoned_input_never_enters_a_later_sum(cause):
    with session() as s:
        fed = v1.placeholder(tf.int32, [])
        result = hvd.allreduce(fed, op=hvd.Sum)
        if hvd.rank() == 0 and cause == "timeout":
            with pytest.raises(tf.errors.DeadlineExceededError):
                s.run(result, {fed: 100}, v1.RunOptions(timeout_in_ms=300))
        elif hvd.rank() == 0:
            failing = v1.py_func(lambda: time.sleep(0.3) or int("boom"), [], [])
            with pytest.raises(tf.errors.InvalidArgumentError, match="boom"):
                s.run([result, failing], {fed: 100})
        s.run(hvd.allreduce(0))  # the peers ask only after rank 0 has given up
        assert s.run(result, {fed: 2 if hvd.rank() else 1}) == 1 + 2 * (hvd.size() - 1)


@on(2)
def test_a_name_that_is_still_pending_is_refused():
    if hvd.rank() == 1:
        hvd.allreduce(0, name="refused")
        assert hvd.allreduce(1, op=hvd.Sum, name="twice").numpy() == 2
        return
    with ThreadPoolExecutor(2) as pool:
        calls = as_completed([pool.submit(hvd.allreduce, 1, op=1, name="twice") for _ in "ab"])
        with pytest.raises(tf.errors.InvalidArgumentError, match="'twice'.*still pending"):
            next(calls).result()
        hvd.allreduce(0, name="refused")
        assert next(calls).result().numpy() == 2


INVALID = tf.errors.InvalidArgumentError
REFUSALS = {
    "root": (lambda: hvd.broadcast(1, 7), INVALID, "root_rank is 7, but the ranks are 0 to"),
    "root beyond int32": (lambda: hvd.broadcast(1, 2**32), (INVALID, ValueError), "4294967296"),
    "set beyond int32": (lambda: hvd.size_op(2**32), (INVALID, ValueError), "4294967296"),
    "long name": (
        lambda: hvd.allreduce(1, name="n" * 5000),
        INVALID,
        "5000 bytes; the limit is 4096",
    ),
    "name": (lambda: hvd.allreduce(1, name=3), TypeError, "not 3"),
    "nan": (lambda: hvd.allreduce(1.0, prescale_factor=float("nan")), INVALID, "finite, not nan"),
    "op": (lambda: hvd.allreduce(1, op=9), ValueError, "not 9"),
    "both": (lambda: hvd.allreduce(1, average=True, op=hvd.Sum), ValueError, "not both"),
    "string": (lambda: hvd.allreduce("a", op=hvd.Sum), TypeError, "Sum does not apply to string"),
    "bool": (lambda: hvd.allreduce(True), TypeError, "Average does not apply to bool"),
    "complex": (lambda: hvd.allreduce(1j, op=hvd.Max), TypeError, "Max does not apply to complex"),
    "handle": (lambda: hvd.broadcast(tf.Variable(1).handle, 0), TypeError, "dtype resource"),
    "scalar": (lambda: hvd.allgather(1), tf.errors.FailedPreconditionError, "scalar has no rows"),
    "sparse op": (lambda: hvd.allreduce(slices(), op=hvd.Max), NotImplementedError, "not Max"),
    "sparse scale": (
        lambda: hvd.allreduce(slices(), prescale_factor=2),
        NotImplementedError,
        "by 2",
    ),
    "process set": (lambda: hvd.allreduce(1, process_set=[0]), ValueError, r"not \[0\]"),
    "eager": (lambda: hvd.broadcast_global_variables(0), RuntimeError, "broadcast_variables"),
    "optimizer": (lambda: hvd.DistributedOptimizer("adam"), TypeError, "not 'adam'"),
    "chief": (lambda: hvd.Supervisor(root_rank=7), ValueError, "root_rank is 7"),
}


@on(1, 2)
@pytest.mark.parametrize("what", list(REFUSALS))
def test_bad_arguments_on_one_rank(what):
    call, error, message = REFUSALS[what]
    if hvd.rank() == 0:
        with pytest.raises(error, match=message):
            call()
    assert_usable()


@on(1)
def test_a_scalar_cannot_be_gathered_in_a_graph():
    with session(), pytest.raises(ValueError, match="at least rank 1"):
        hvd.allgather(tf.constant(1))


@on(2)
def test_the_deprecated_average_argument():
    with pytest.warns(DeprecationWarning, match="average"):
        assert hvd.allreduce(tf.constant(3), average=False).numpy() == 6
