"""A loss scaler skips a step on all ranks, also for an overflow in a gradient that stays local."""

import numpy as np
import pytest
from harness.graphs import session, v1
from harness.ranks import on

import hvd_tf as hvd


@on(2)
@pytest.mark.legs("latest")
@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum])
def test_an_overflow_in_one_ranks_local_gradient(op):
    with session() as s:
        shared, local = (v1.Variable(0.0, name=x, use_resource=True) for x in ("shared", "local"))
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), op=op)
        optimizer.register_local_var(local)
        scale, slope = v1.train.experimental.DynamicLossScale(8), v1.placeholder("float32", [])
        scaler = v1.train.experimental.MixedPrecisionLossScaleOptimizer(optimizer, scale)
        step = scaler.minimize(shared + local * slope)
        s.run(v1.global_variables_initializer())
        s.run(step, {slope: np.inf if hvd.rank() else 1.0})
        assert s.run([shared, local, scale()]) == [0, 0, 4]
        s.run(step, {slope: 1.0})
        assert s.run(shared) == -1
