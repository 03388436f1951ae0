"""What our code decides for CUDA tensors, shown with PyTorch's fake ones, which hold no data."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness.ranks import on
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import hvd_tf.torch as hvd
from hvd_tf._torch.distributed import hooks
from hvd_tf._torch.training import state
from hvd_tf.torch import ddp


@on(2)
def test_resumed_state_goes_to_the_gpu_of_its_parameter():
    with FakeTensorMode(), mock.patch.object(state, "_overwrite"):  # it would move the data
        weights = [torch.ones(3, device=f"cuda:{2 * hvd.rank() + i}") for i in range(2)]
        optimizer = torch.optim.SGD(weights)
        for weight in weights if hvd.rank() == 0 else []:
            optimizer.state[weight] = {"mean": torch.ones_like(weight), "step": torch.ones(())}
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    for weight in weights:
        devices = {name: value.device for name, value in optimizer.state[weight].items()}
        assert devices == {"mean": weight.device, "step": torch.device("cpu")}


@pytest.mark.parametrize("name", ["allreduce_hook", "fp16_compress_hook", "bf16_compress_hook"])
@pytest.mark.parametrize(
    "backend, device, is_pytorchs",
    [
        ("nccl", "cuda", True),
        ("cpu:gloo,cuda:nccl", "cuda", True),
        ("cpu:gloo,cuda:nccl", "cpu", False),
        ("gloo", "cuda", False),
    ],
)
def test_only_one_side_uses_nccl_for_ddp(name, backend, device, is_pytorchs, monkeypatch):
    with FakeTensorMode():
        bucket = mock.Mock(buffer=mock.Mock(return_value=torch.ones(3, device=device)))
    config = str(dist.distributed_c10d.BackendConfig(backend))
    ours = dict.fromkeys(["startup", "heap", "allreduce", "futures"], mock.DEFAULT)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    with mock.patch.object(default_hooks, name) as pytorchs, mock.patch.multiple(
        hooks, **ours
    ) as engine:
        getattr(ddp, name)(None, bucket)
    assert (pytorchs.called, engine["allreduce"].start.called) == (is_pytorchs, not is_pytorchs)
