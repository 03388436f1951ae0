"""Broadcasting variables."""

import re
import warnings

import pytest
import tensorflow as tf
from harness.graphs import session, v1
from harness.ranks import EVERYWHERE, on
from numpy.testing import assert_array_equal

import hvd_tf as hvd


@on(*EVERYWHERE)
@pytest.mark.parametrize("use_resource", [False, True])
def test_every_kind_of_variable(use_resource):
    rank, root = hvd.rank(), hvd.size() - 1
    values = {
        "float": lambda rank: [[rank + 0.5]],
        "int": lambda rank: rank,
        "flag": lambda rank: rank == root,
        "text": lambda rank: [b"x" * (3 * rank), b"%d" % rank],
    }
    with tf.Graph().as_default(), v1.variable_scope("model", use_resource=use_resource):
        variables = {
            name: v1.get_variable(name, initializer=tf.constant(values[name](rank)))
            for name in sorted(values, reverse=rank % 2)
        }
        parts = v1.get_variable(
            "parts",
            [10, 3],
            initializer=v1.constant_initializer(rank),
            partitioner=v1.fixed_size_partitioner(3),
        )
        before = hvd.broadcast_global_variables(root)
        with v1.Session(config=hvd.session_config()) as s:
            for op in [before, hvd.broadcast_variables([parts, *variables.values()] * 2, root)]:
                s.run(v1.global_variables_initializer())
                op.run()
                for name, value in s.run(variables).items():
                    assert_array_equal(value, values[name](root))
                assert_array_equal(s.run(tf.convert_to_tensor(parts)), root)


@on(1, 2, "2+1")
@pytest.mark.parametrize("wrap", ["eager", "function"])
def test_variables_that_share_a_name(wrap):
    variables = [tf.Variable([i + 10.0 * hvd.rank()]) for i in range(4)]
    if wrap == "eager":
        assert hvd.broadcast_variables(variables, 0) is None
    else:
        tf.function(lambda: hvd.broadcast_variables(variables, 0) and None)()
    assert [variable.numpy()[0] for variable in variables] == [0, 1, 2, 3]


@on(2)
def test_a_keras_model():
    model = tf.keras.Sequential(
        [tf.keras.layers.Dense(2, name=name) for name in "ab"], name="model"
    )
    model(tf.ones([1, 2]))
    for variable in model.variables:
        variable.assign(tf.ones(variable.shape) * hvd.rank())
    hvd.broadcast_variables(model.variables, 1)
    assert all((weights == 1).all() for weights in model.get_weights())


@on(2)
def test_no_variables():
    with session() as s:
        assert s.run(hvd.broadcast_global_variables(0)) is None


@on(2, "2+1")
@pytest.mark.parametrize(
    "odd_shapes, message",
    [
        ({"a": [2], "b": [3], "c": [1]}, "rank {} has 'c: float32 [1]' but rank 0 does not."),
        ({"a": [2]}, "rank 0 has 'b: float32 [3]' but rank {} does not."),
        ({"a": [2], "b": [4]}, "rank 0 has 'b: float32 [3]' but rank {} has 'b: float32 [4]'."),
    ],
    ids=["extra", "missing", "reshaped"],
)
def test_lists_that_differ_fail_at_once_and_change_nothing(odd_shapes, message):
    last = hvd.size() - 1
    shapes = odd_shapes if hvd.rank() == last else {"a": [2], "b": [3]}
    with session() as s:
        mine = v1.constant_initializer(hvd.rank())
        variables = [
            v1.get_variable(name, shape, initializer=mine) for name, shape in shapes.items()
        ]
        s.run(v1.global_variables_initializer())
        with pytest.raises(tf.errors.FailedPreconditionError) as caught:
            s.run(hvd.broadcast_global_variables(0))
        assert message.format(last) in caught.value.message
        assert all((value == hvd.rank()).all() for value in s.run(variables))


@on(2)
@pytest.mark.parametrize("is_resource", [False, True])
def test_a_later_update_leaves_the_roots_broadcast_value_alone(is_resource):
    with session() as s:
        variable = v1.Variable(tf.fill([50_000], hvd.rank() + 1.0), use_resource=is_resource)
        value = hvd.broadcast(variable, 0)
        with tf.control_dependencies([value]):
            update = variable.assign_add(tf.ones([50_000]))
        s.run(variable.initializer)
        assert set(s.run([value, update])[0]) == {1}


@on(2)
@pytest.mark.parametrize("use_resource", [False, True])
def test_a_broadcast_that_is_built_before_the_model_names_what_it_misses(use_resource):
    with tf.Graph().as_default(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hvd.broadcast_global_variables(0)
        v1.train.create_global_step()  # starts the same on every rank
        for name in ("kernel", "bias"):
            v1.get_variable(name, [2], use_resource=use_resource)
        assert len(v1.trainable_variables()) == 2
    (message,) = (str(each.message) for each in caught if each.category is UserWarning)
    assert re.search(r"at test_variables.py:\d+ misses 'kernel', .* at test_variables.py", message)
