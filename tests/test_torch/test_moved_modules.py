"""What version 0.1 pickled still loads and works. saved/write.py says what that is."""

import pickle
from pathlib import Path

import pytest
import torch
from harness.ranks import on

import hvd_tf.torch as hvd
from hvd_tf.torch import ddp
from test_torch.test_distributed.test_ddp import parallel, start


def load():
    start()
    return torch.load(Path(__file__).parent / "saved" / "0.1.pt", weights_only=False)


@on(2)
def test_models_optimizers_and_public_names():
    saved = load()
    assert type(saved["model"][1]) is hvd.SyncBatchNorm
    torch.testing.assert_close(saved["model"](saved["x"]), saved["output"])
    assert saved["optimizer"].state[saved["model"][0].weight]["step"] == 1
    assert saved["compressors"] == [hvd.Compression.none, hvd.Compression.fp16]
    assert saved["hooked"]._comm_hooks[0][0] is ddp.bf16_compress_hook
    assert len(saved["public"]) > 30
    for name, value in saved["public"].items():
        assert value is getattr(ddp if name in ddp.__all__ else hvd, name)


@on(2)
@pytest.mark.parametrize("pickled_again", [False, True])
def test_a_fused_optimizer_goes_on_with_its_momentum(pickled_again):
    saved = load()
    pair = saved["fused"], saved["state"]
    model, state = pickle.loads(pickle.dumps(pair)) if pickled_again else pair
    before = model.bias.item()
    model.zero_grad()
    fused = parallel(model, ddp.hook_then_optimizer(ddp.allreduce_hook, state))
    fused(saved["x"]).sum().backward()
    assert before - model.bias.item() == pytest.approx(0.1 * (0.9 * 4 + 4))
