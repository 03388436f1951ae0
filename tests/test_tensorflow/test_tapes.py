"""DistributedGradientTape, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import rank_sum
from harness.ranks import on
from numpy.testing import assert_allclose, assert_array_equal

import hvd_tf as hvd


@on(1, 2, "2+1")
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"groups": 9}, {"gradient_predivide_factor": 2.0, "sparse_as_dense": True}],
    ids=str,
)
def test_nested_sources_are_averaged(traced, options):
    sources = {"a": tf.Variable([1.0, 2]), "b": [tf.Variable(np.ones((4, 1))), tf.Variable(0.0)]}

    def step():
        with tf.GradientTape() as tape:
            rows = tf.cast(tf.gather(sources["b"][0], [hvd.rank(), 3, 3]), tf.float32)
            loss = tf.reduce_sum(sources["a"] * hvd.rank()) + tf.reduce_sum(rows)
        tape = hvd.DistributedGradientTape(tape, **options)
        assert isinstance(tape, tf.GradientTape) and type(tape).__name__ == "GradientTape"
        grads = tape.gradient(loss, sources)
        assert grads["b"][1] is None
        return grads["a"], tf.convert_to_tensor(grads["b"][0])

    dense, table = (tf.function(step, autograph=False) if traced else step)()
    assert_allclose(dense, rank_sum() / hvd.size())
    assert_allclose(table[:, 0], [*((np.arange(3) < hvd.size()) / hvd.size()), 2])


@on(2)
def test_repeated_rows_stay_apart_as_in_one_process():
    table = tf.Variable(tf.zeros([100, 2]))
    with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
        loss = tf.gather(table, [7, 7, hvd.rank()])
    grad = tape.gradient(loss, table)
    assert_array_equal(grad.indices, [7, 7, 0, 7, 7, 1])
    assert_array_equal(grad.values, np.ones((6, 2)))


@on(2)
@pytest.mark.parametrize("scale", [True, False])
def test_local_sources(scale):
    layer, shared = (
        tf.keras.layers.Dense(1, use_bias=False),
        tf.Variable(1.0, name=f"of{hvd.rank()}"),
    )
    with tf.GradientTape(persistent=True) as tape:
        loss = (layer(tf.ones([1, 1])) + shared) * (hvd.rank() + 1.0)
    tape = hvd.PartialDistributedGradientTape(tape, local_layers=layer, scale_local_gradients=scale)
    sources = [shared, *layer.trainable_weights]
    ((kernel, own),), ((_, mean),) = tape.get_local_and_global_gradients(
        loss, sources, use_generic_names=True
    )
    assert kernel is sources[1] and mean.numpy() == 1.5
    assert own.numpy() == (hvd.rank() + 1) / (2 if scale else 1)
    unused = tape.gradient(
        loss, tf.Variable(1.0), unconnected_gradients=tf.UnconnectedGradients.ZERO
    )
    assert unused.numpy() == 0
    with pytest.raises(ValueError, match="must be Keras layers, not 3"):
        hvd.PartialDistributedGradientTape(tape, local_layers=[3])


@on(2)
@pytest.mark.parametrize("kind", ["DistributedGradientTape", "PartialDistributedGradientTape"])
def test_a_predivide_factor_needs_the_average(kind):
    with pytest.raises(ValueError, match="gradient_predivide_factor=2 needs op=Average, not Sum"):
        getattr(hvd, kind)(tf.GradientTape(), op=hvd.Sum, gradient_predivide_factor=2)
