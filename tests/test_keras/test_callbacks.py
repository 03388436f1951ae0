"""The callbacks that average metrics and check the replicas."""

import pytest
import tensorflow as tf
from harness.ranks import on

import hvd_tf.keras as hvd
from test_keras.models import (
    build,
    callbacks,
    fit,
    sgd,
)
from test_keras.models import environment as environment


@on(2)
def test_metrics_that_only_some_ranks_have():
    logs = {"loss": hvd.rank(), "note": "text", **({"val_loss": 3.0} if hvd.rank() == 0 else {})}
    callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    assert logs == {"loss": 0.5, "note": "text", **({"val_loss": 3.0} if hvd.rank() == 0 else {})}


@on(2)
def test_the_replica_check():
    check = callbacks.CheckReplicasCallback(2)
    model = build(hvd.DistributedOptimizer(sgd()), seed=hvd.rank())
    with pytest.raises(tf.errors.InvalidArgumentError, match="4 of their variables: hidden.*bias"):
        fit(model, True, callbacks=[check])
    fit(model, True, callbacks=[callbacks.BroadcastGlobalVariablesCallback(0), check])
