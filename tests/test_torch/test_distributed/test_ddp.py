"""The hooks and the back end, under DistributedDataParallel."""

import copy
import io
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness.launch import TESTS, run
from harness.ranks import on
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import (
    _FunctionalAdagrad,
    _FunctionalAdam,
    _FunctionalAdamW,
    _FunctionalSGD,
)

import hvd_tf.torch as hvd
from hvd_tf._torch.distributed import hooks
from hvd_tf.torch import ddp
from test_torch.compression import assert_sent_as
from test_torch.models import assert_same_weights, loss, sgd, train, twins, whole_loss

SETTINGS = {
    "SGD": (_FunctionalSGD, dict(momentum=0.9, weight_decay=0.01)),
    "Adam": (_FunctionalAdam, dict(betas=(0.8, 0.99))),
    "AdamW": (_FunctionalAdamW, dict(weight_decay=0.1)),
}


def start():
    if not dist.is_initialized():
        dist.init_process_group("hvd_tf")


def parallel(model, hook=None, **options):
    start()
    # One bucket at first, and several once DDP has rebuilt them.
    result = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001, **options)
    if hook:
        result.register_comm_hook(None, hook)
    return result


def train_fused(model, steps, loss_of=loss):
    for step in steps:
        model.zero_grad()
        loss_of(model, step).backward()


@on(1, 3, "2+1")
def test_hooks_match_one_process():
    for hook, wire, tolerance in [
        (None, torch.float32, 1e-6),
        (ddp.allreduce_hook, torch.float32, 1e-6),
        (ddp.fp16_compress_hook, torch.float16, 2e-4),
        (ddp.bf16_compress_hook, torch.bfloat16, 2e-3),
    ]:
        model, twin = twins(hvd.rank())[0], twins(0)[0]
        wrapped = parallel(model, hook)
        train(wrapped, torch.optim.SGD(model.parameters(), 0.1), loss)
        train(twin, torch.optim.SGD(twin.parameters(), 0.1), whole_loss)
        assert_same_weights(model, twin, tolerance)
        assert_sent_as(wire, wrapped, model[2].bias, list)


@on(3)
@pytest.mark.parametrize("name", ["ALLREDUCE", "FP16_COMPRESS"])
def test_pytorchs_builtin_hooks_match_one_process(name):
    model, twin = twins()
    wrapped = parallel(model)
    wrapped._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, name))
    train(wrapped, torch.optim.SGD(model.parameters(), 0.1), loss)
    train(twin, torch.optim.SGD(twin.parameters(), 0.1), whole_loss)
    assert_same_weights(model, twin, 2e-4)


@on(3)
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("as_view", [False, True])
def test_the_fused_optimizer_matches_a_plain_step(name, as_view):
    functional, settings = SETTINGS[name]
    ordinary = getattr(torch.optim, name)
    for kind, hook, is_static in [
        (ordinary, ddp.allreduce_hook, False),
        (functional, ddp.allreduce_hook, True),
        (ordinary, default_hooks.allreduce_hook, False),
    ]:
        model, twin = twins()
        state = ddp.OptimizerHookState(kind, 0.01, **settings)
        options = dict(gradient_as_bucket_view=as_view, static_graph=is_static)
        fused = parallel(model, ddp.hook_then_optimizer(hook, state), **options)
        train_fused(fused, range(6))
        train(parallel(twin), ordinary(twin.parameters(), 0.01, **settings), loss, range(6))
        assert fused._has_rebuilt_buckets
        assert_same_weights(model, twin, 2e-5)
        assert not torch.equal(model[0].weight, twins()[0][0].weight)


@on(3)
@pytest.mark.parametrize("by_model", [False, True])
@pytest.mark.parametrize("is_functional", [False, True])
def test_the_fused_state_is_saved_and_its_rate_changed(by_model, is_functional):
    def make(model):
        state = ddp.OptimizerHookState(_FunctionalAdam if is_functional else torch.optim.Adam, 0.01)
        fused = parallel(model, ddp.hook_then_optimizer(ddp.allreduce_hook, state))
        return fused, state, [list(model.parameters())] * by_model

    model, twin = twins()
    fused, state, which = make(model)
    train_fused(fused, range(3))
    state.lr = 0.002
    train_fused(fused, [3])
    file = io.BytesIO()
    torch.save(state.state_dict(*which), file)
    fused, state, which = make(copy.deepcopy(model))
    state.load_state_dict(torch.load(io.BytesIO(file.getvalue())), *which)
    train_fused(fused, [4, 5])

    optimizer = torch.optim.Adam(twin.parameters(), 0.01)
    train(twin, optimizer, whole_loss, range(3))
    optimizer.param_groups[0]["lr"] = 0.002
    train(twin, optimizer, whole_loss, range(3, 6))
    assert_same_weights(fused, twin, 1e-4)


@on(3)
def test_the_fused_optimizer_with_channels_last():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    twin, images = copy.deepcopy(model), torch.randn(3, 3, 4, 4)
    state = ddp.OptimizerHookState(torch.optim.SGD, 0.1)
    fused = parallel(model, ddp.hook_then_optimizer(ddp.allreduce_hook, state))
    train_fused(fused, range(3), lambda m, _: m(images[hvd.rank(), None]).square().mean())
    plain = torch.optim.SGD(twin.parameters(), 0.1)
    train(twin, plain, lambda m, _: m(images).square().mean(), range(3))
    assert_same_weights(model, twin)


@on(3)
@pytest.mark.parametrize("form", ["class", "instance", "no step_param"])
def test_pytorchs_names_for_the_fused_optimizer_warn_once(form):
    model, twin = twins()
    which = 2 if form == "instance" else slice(None)
    with warnings.catch_warnings(record=True) as caught:
        if form == "instance":
            instance = _FunctionalAdam([], 0.01, _allow_empty_param_list=True)
            state = ddp._OptimizerHookState(instance, params=model[which].parameters())
        else:
            kind = _FunctionalAdam if form == "class" else _FunctionalAdagrad
            state = ddp._OptimizerHookState(kind, 0.01)
        hook = ddp._hook_then_optimizer(ddp.allreduce_hook, optimizer_state=state)
        train_fused(parallel(model, hook), range(4))
    assert sum("functional optimizers" in str(each.message) for each in caught) == 1
    plain = torch.optim.Adagrad if form == "no step_param" else torch.optim.Adam
    train(twin, plain(twin[which].parameters(), 0.01), whole_loss)
    assert_same_weights(model, twin, 1e-4)
    if form != "no step_param":
        assert state.functional_optimizer.state[model[2].weight]["step"] == 4


@on(3)
def test_over_nccl_the_hooks_leave_the_buckets_to_pytorch():
    """There is no GPU, so a group of ours stands in for NCCL's."""
    model, twin = twins()
    with mock.patch.object(hooks, "_is_on_nccl", return_value=True):
        with mock.patch.object(hooks, "allreduce", None):
            train(parallel(model, ddp.allreduce_hook), sgd(model), loss)
        with pytest.raises(ValueError, match="must be None or a torch.distributed group"):
            ddp.allreduce_hook(hvd.ProcessSet([0, 1]), mock.Mock())
    train(twin, sgd(twin), whole_loss)
    assert_same_weights(model, twin)


def test_optimizers_that_cannot_be_fused():
    for kind in (torch.optim.LBFGS, dict):
        with pytest.raises(ValueError, match="cannot update one parameter"):
            ddp.OptimizerHookState(kind)


@on(3)
def test_unused_and_sparse_parameters():
    class Branches(nn.ModuleList):
        def forward(self, rank):
            return self[1 + rank % 2](self[0](torch.tensor([rank, 3]))).sum()

    torch.manual_seed(0)
    model = Branches([nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1), nn.Linear(2, 1)])
    twin = copy.deepcopy(model)
    wrapped = parallel(model, ddp.allreduce_hook, find_unused_parameters=True)
    train(wrapped, torch.optim.SGD(model.parameters(), 0.1), lambda m, _: m(hvd.rank()))
    train(twin, torch.optim.SGD(twin.parameters(), 0.1), lambda m, _: sum(map(m, range(3))) / 3)
    assert_same_weights(model, twin)


@on(2)
@pytest.mark.parametrize("as_view", [False, True])
@pytest.mark.parametrize("is_static", [False, True])
def test_the_fused_optimizer_steps_what_any_rank_used_and_no_more(as_view, is_static):
    class Branches(nn.ModuleList):
        def forward(self, rank, step):
            which = rank if is_static else (rank + step) % 3
            return self[which](self[4](torch.ones(2))).square().sum()

    torch.manual_seed(0)
    model = Branches(nn.Linear(2, 2) for _ in range(5))
    twin, settings = copy.deepcopy(model), dict(lr=0.1, weight_decay=0.5, momentum=0.9)
    state = ddp.OptimizerHookState(torch.optim.SGD, **settings)
    fused = parallel(
        model,
        ddp.hook_then_optimizer(ddp.allreduce_hook, state),
        gradient_as_bucket_view=as_view,
        **{"static_graph" if is_static else "find_unused_parameters": True},
    )
    train_fused(fused, range(4), lambda m, step: m(hvd.rank(), step))
    plain = torch.optim.SGD(twin.parameters(), **settings)
    train(twin, plain, lambda m, step: (m(0, step) + m(1, step)) / 2)
    assert_same_weights(model, twin)


def test_the_hooks_on_gloo(tmp_path):
    program = [TESTS / "programs" / "torch_faults.py", "trains_on_gloo", tmp_path / "store"]
    assert run(2, program, env={"GLOO_SOCKET_IFNAME": "lo"}).count("matches") == 2


@on(3)
def test_power_sgd():
    """Its approximation is linear in the gradients, so one rank with the whole batch must agree."""
    start()
    alone = [dist.new_group([rank]) for rank in range(3)][hvd.rank()]
    pair = twins()
    for model, group, loss_of in zip(pair, [None, alone], [loss, whole_loss]):
        state = powerSGD_hook.PowerSGDState(
            group, 2, start_powerSGD_iter=2, use_error_feedback=False
        )
        wrapped = parallel(model, process_group=group)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(wrapped, torch.optim.SGD(model.parameters(), 0.1), loss_of, range(12))
        assert len(state.p_memory_dict) > 1 and state.compression_stats()[0] > 2
    assert_same_weights(*pair, 1e-4)
