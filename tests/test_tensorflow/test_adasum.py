"""Adasum, as a reduction and in the optimizer."""

import numpy as np
import pytest
import tensorflow as tf
from harness import reference
from harness.graphs import everyones, session, v1
from harness.ranks import EVERYWHERE, on
from numpy.testing import assert_allclose

import hvd_tf as hvd


@on(*EVERYWHERE)
@pytest.mark.parametrize(
    "dtype, tolerance", [("float16", 1e-2), ("float32", 1e-6), ("float64", 1e-12)]
)
def test_adasum(dtype, tolerance):
    inputs = [everyones(3, shape, dtype) for shape in [(), (0,), (5, 3), (200_001,)]]
    inputs.append([np.zeros(4, dtype)] * hvd.size())
    mine = [arrays[hvd.rank()] for arrays in inputs]
    for output, arrays in zip(hvd.grouped_allreduce(mine, op=hvd.Adasum), inputs):
        assert_allclose(output, reference.adasum(arrays), atol=tolerance, rtol=tolerance)
    with pytest.raises(TypeError, match="Adasum does not apply to int32"):
        hvd.allreduce(1, op=hvd.Adasum)


@on(2, "2+1")
@pytest.mark.parametrize("resource", [False, True])
def test_the_adasum_optimizer_combines_weight_changes(resource):
    slopes = [np.array([1.0 + r, 2, -r]) for r in range(hvd.size())]
    with session() as s:
        weight = v1.get_variable("w", initializer=np.ones(3), use_resource=resource)
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(0.1, 0.5), op=hvd.Adasum)
        step = optimizer.minimize(tf.reduce_sum(weight * slopes[hvd.rank()]))
        s.run(v1.global_variables_initializer())
        s.run(step), s.run(step)
        assert_allclose(s.run(weight), 1 - 0.1 * 2.5 * reference.adasum(slopes), atol=1e-7)
