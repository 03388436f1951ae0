"""The check that replicas are equal."""

import pytest
import torch
from harness.ranks import on

import hvd_tf.torch as hvd
from test_torch.models import twins


@on(3, "2+1")
def test_check_replicas():
    model, _ = twins()
    hvd.check_replicas(model)
    model[2].weight.data.view(torch.int32)[3, 4] ^= hvd.rank() == 0
    with pytest.raises(RuntimeError, match=r"in 1 of their variables: 2.weight on rank 0\."):
        hvd.check_replicas(model)
    hvd.check_replicas({"scalar": torch.tensor(1).bfloat16(), "empty": torch.ones(0)})
