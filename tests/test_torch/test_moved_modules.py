"""What earlier versions pickled still loads and works. The scripts in saved/ say what that is."""

import pickle
import types
from pathlib import Path

import pytest
import torch
from harness.ranks import on

import hvd_tf.torch as hvd
from hvd_tf.torch import ddp
from test_torch.models import assert_same_weights, sgd, train
from test_torch.test_distributed.test_ddp import parallel, start


class WithoutFunctions(pickle.Unpickler):
    """0.1.pt also lists every public function. Of those, stored state holds only the hooks."""

    def find_class(self, module, name):
        is_function = name.islower() or name == "DistributedOptimizer"
        if module.startswith("hvd_tf") and is_function and not name.endswith("_hook"):
            return None
        return super().find_class(module, name)


def load(name):
    start()
    module = types.SimpleNamespace(__name__="pickle", Unpickler=WithoutFunctions)
    path = Path(__file__).parent / "saved" / name
    return torch.load(
        path, weights_only=False, pickle_module=module if name == "0.1.pt" else pickle
    )


@on(2)
def test_models_optimizers_and_hooks():
    saved = load("0.1.pt")
    assert type(saved["model"][1]) is hvd.SyncBatchNorm
    torch.testing.assert_close(saved["model"](saved["x"]), saved["output"])
    assert saved["optimizer"].state[saved["model"][0].weight]["step"] == 1
    assert saved["compressors"] == [hvd.Compression.none, hvd.Compression.fp16]
    assert saved["hooked"]._comm_hooks[0][0] is ddp.bf16_compress_hook
    for name in ("allreduce_hook", "fp16_compress_hook", "OptimizerHookState"):
        assert saved["public"][name] is getattr(ddp, name)
    assert load("format_2.pt")["hooked"]._comm_hooks[0][0] is ddp.fp16_compress_hook


@on(2)
@pytest.mark.parametrize(
    "name, how",
    [("0.1.pt", "as is"), ("0.1.pt", "again"), ("format_2.pt", "as is"), ("format_2.pt", "dict")],
)
def test_a_fused_optimizer_goes_on_with_its_momentum(name, how):
    saved = load(name)
    pair = saved["fused"], saved["state"]
    model, state = pickle.loads(pickle.dumps(pair)) if how == "again" else pair
    if how == "dict":
        state = ddp.OptimizerHookState(torch.optim.SGD, 1.0, momentum=0.9)
        state.load_state_dict(saved["state_dict"], model.parameters())
    before = model.bias.item()
    model.zero_grad()
    fused = parallel(model, ddp.hook_then_optimizer(ddp.allreduce_hook, state))
    fused(saved["x"]).sum().backward()
    assert before - model.bias.item() == pytest.approx(0.1 * (0.9 * 4 + 4))


@on(2)
@pytest.mark.parametrize("how", ["pickle", "dict"])
def test_a_sharded_optimizer_goes_on_with_its_momentum(how):
    saved = load("format_2.pt")
    model, x = saved["model"], saved["x"]
    plain = saved["optimizer"] if how == "pickle" else sgd(model)
    optimizer = hvd.DistributedOptimizer(plain, sharded=True)
    if how == "dict":
        optimizer.load_state_dict(saved["optimizer_dict"])
    train(model, optimizer, lambda m, _: m(x[hvd.rank() :: 2]).square().mean(), range(2))
    twin = torch.nn.Linear(*model.weight.shape[::-1])
    twin.load_state_dict(saved["first_weights"])
    train(twin, sgd(twin), lambda m, _: m(x).square().mean(), range(4))
    assert_same_weights(model, twin)
