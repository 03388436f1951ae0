"""DistributedOptimizer on each rank's share, against one process on the whole batch."""

import copy
import warnings

import numpy as np
import pytest
import torch
from harness import reference
from harness.ranks import on
from torch import nn

import hvd_tf.torch as hvd
from test_torch.compression import assert_sent_as
from test_torch.models import assert_same_weights, loss, sgd, train, twins, whole_loss, wrapped


@on(1, 3, "2+1")
def test_options():
    for options, tolerance in [
        (lambda m: {}, 1e-5),
        (lambda m: {"compression": hvd.Compression.fp16}, 1e-3),
        (lambda m: {"groups": 2, "gradient_predivide_factor": 4}, 1e-5),
        (lambda m: {"groups": [[m[0].bias, m[2].weight]]}, 1e-5),
    ]:
        model, twin = twins()
        optimizer = wrapped(model, **options(model))
        assert isinstance(optimizer, torch.optim.SGD) and type(optimizer).__name__ == "SGD"
        assert "horovod" in str(type(optimizer))
        train(model, optimizer, loss)
        train(twin, sgd(twin), whole_loss)
        assert_same_weights(model, twin, tolerance)
        is_compressed = "compression" in options(model) and hvd.size() > 1
        wire = torch.float16 if is_compressed else torch.float32
        assert_sent_as(wire, model, model[2].bias, optimizer.synchronize)


@on(3)
def test_accumulation_clipping_and_a_scheduler():
    def run(model, optimizer, loss_of):
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(0, 6, 2):
            optimizer.zero_grad(set_to_none=step > 0)
            loss_of(model, step).backward()
            loss_of(model, step + 1).backward()
            getattr(optimizer, "synchronize", list)()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with getattr(optimizer, "skip_synchronize", torch.enable_grad)():
                optimizer.step()
            schedule.step()

    model, twin = twins()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(model, wrapped(model, backward_passes_per_step=2), loss)
    run(twin, sgd(twin), whole_loss)
    assert_same_weights(model, twin)


@on(3)
@pytest.mark.parametrize("sparse_as_dense", [False, True])
@pytest.mark.parametrize("groups", [None, 1])
def test_sparse_and_unused_parameters(sparse_as_dense, groups):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(9, 2, sparse=True), nn.Linear(2, 1), nn.Linear(2, 1)])
    twin = copy.deepcopy(model)

    def branch(model, step, rank):
        if (rank + step) % 3 == 0:
            return model[1](torch.ones(2)).square().sum()
        return model[2](model[0](torch.tensor([rank, rank, step]))).square().sum()

    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0.1),
        compression=hvd.Compression.fp16,
        sparse_as_dense=sparse_as_dense,
        groups=groups,
    )
    train(model, optimizer, lambda m, step: branch(m, step, hvd.rank()))
    plain = torch.optim.SGD(twin.parameters(), 0.1)
    train(twin, plain, lambda m, step: sum(branch(m, step, r) for r in range(3)) / 3)
    assert model[0].weight.grad.is_sparse
    assert_same_weights(model, twin, 1e-2)


@on(3)
def test_wrapping_keeps_state_and_follows_later_parameters():
    def run(model, wrap, loss_of):
        model[0].bias.requires_grad_(False)
        optimizer = torch.optim.Adam(model[0].parameters(), 0.01)
        train(model, optimizer, whole_loss, [0])
        optimizer = wrap(wrap(optimizer))
        model[0].bias.requires_grad_(True)
        optimizer.add_param_group({"params": model[2].parameters()})
        train(model, optimizer, loss_of)
        model[2].weight.requires_grad_(False)
        train(model, optimizer, loss_of)

    model, twin = twins()
    run(model, hvd.DistributedOptimizer, loss)
    run(twin, lambda optimizer: optimizer, whole_loss)
    assert_same_weights(model, twin, 1e-4)


@on(3)
@pytest.mark.parametrize("name", ["SGD", "LBFGS"])
def test_closures(name):
    def run(model, wrap, loss_of):
        optimizer = wrap(getattr(torch.optim, name)(model.parameters(), 0.05))

        def closure():
            optimizer.zero_grad()
            value = loss_of(model, 0)
            value.backward()
            return value

        optimizer.step(closure)

    model, twin = twins()
    run(model, hvd.DistributedOptimizer, loss)
    run(twin, lambda optimizer: optimizer, whole_loss)
    assert_same_weights(model, twin, 1e-3)


@on(3)
def test_two_unnamed_optimizers_overlap():
    model, twin = twins()
    optimizers = [hvd.DistributedOptimizer(sgd(model[i])) for i in (0, 2)]
    loss(model, 0).backward()
    for optimizer in optimizers:
        optimizer.step()
    train(twin, sgd(twin), whole_loss, [0])
    assert_same_weights(model, twin)


@on(3)
def test_a_process_set():
    ends = hvd.add_process_set([0, 2])
    model, twin = twins()
    train(model, wrapped(model, process_set=ends), loss)
    train(twin, sgd(twin), lambda m, step: loss(m, step, ends.ranks if ends.included() else [1]))
    hvd.remove_process_set(ends)
    assert_same_weights(model, twin)


@on(3)
def test_uneven_data():
    model, twin = twins()
    train(model, wrapped(model), loss, range(hvd.rank() + 1))
    hvd.join()
    train(twin, sgd(twin), lambda m, s: loss(m, s, range(s, 3)) * (3 - s) / 3, range(3))
    assert_same_weights(model, twin)


@on(3)
def test_adasum():
    model, start = twins()
    train(model, wrapped(model, op=hvd.Adasum), loss, [0])
    alone = [copy.deepcopy(start) for _ in range(3)]
    for rank, each in enumerate(alone):
        train(each, sgd(each), lambda m, step, rank=rank: loss(m, step, [rank]), [0])
    for ours, before, *after in zip(*(m.state_dict().values() for m in [model, start, *alone])):
        change = reference.adasum([(x - before).numpy() for x in after])
        np.testing.assert_allclose(ours - before, change, atol=1e-6)


@on(3)
def test_misuse():
    model, _ = twins()
    pairs = list(model.named_parameters())
    for words, options in [
        ("more than once", {"named_parameters": pairs + pairs[:1]}),
        (r"lacks a parameter of shape \[10\]", {"named_parameters": pairs[:-1]}),
        ("pairs, not '0.weight'", {"named_parameters": dict(pairs)}),
        ("not 0", {"backward_passes_per_step": 0}),
        ("needs op=Average", {"op": hvd.Sum, "gradient_predivide_factor": 2}),
        ("positive, not inf", {"gradient_predivide_factor": float("inf")}),
        ("compress and decompress", {"compression": "fp16"}),
        ("twice", {"groups": [[pairs[0][1]] * 2]}),
    ]:
        with pytest.raises(ValueError, match=words):
            hvd.DistributedOptimizer(sgd(model), **options)
    optimizer = wrapped(model)
    loss(model, 0).backward()
    with pytest.raises(ValueError, match="not 1.5"):
        optimizer.set_backward_passes_per_step(1.5)
    optimizer.synchronize()
    with pytest.warns(UserWarning, match=r"without optimizer.skip_synchronize\(\)"):
        optimizer.step()


@on(2)
def test_the_argument_stays_plain_and_the_type_builds_another():
    model, twin = twins()
    plain = sgd(model)
    optimizer = hvd.DistributedOptimizer(plain, op=hvd.Sum)
    train(model, plain, loss, [0])
    train(twin, sgd(twin), loss, [0])
    assert type(plain) is torch.optim.SGD
    assert_same_weights(model, twin)

    model, twin = twins()
    train(model, type(optimizer)(model.parameters(), **optimizer.defaults), loss)
    train(twin, sgd(twin), lambda m, step: 2 * whole_loss(m, step))
    assert_same_weights(model, twin)


@on(3)
@pytest.mark.parametrize("how", ["step", "unscale_", "synchronize", "fused"])
def test_every_rank_skips_a_step_that_overflows_on_one(how):
    def run(model, wrap, loss_of, overflows):
        optimizer = wrap(torch.optim.SGD(model.parameters(), 0.1, fused=how == "fused"))
        scaler = torch.amp.GradScaler("cpu", 1024)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(
                loss_of(model, step) * (np.inf if overflows and step == 2 else 1)
            ).backward()
            if how == "synchronize":
                getattr(optimizer, "synchronize", list)()
            if how in ("unscale_", "synchronize"):
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            skip = getattr(optimizer, "skip_synchronize", torch.enable_grad)
            with skip() if how == "synchronize" else torch.enable_grad():
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512

    model, twin = twins()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(model, hvd.DistributedOptimizer, loss, hvd.rank() == 2)
    run(twin, lambda optimizer: optimizer, whole_loss, True)
    assert_same_weights(model, twin)


@on(2)
def test_adasum_skips_a_step_that_overflows_on_one_rank():
    model, twin = twins()
    optimizer, scaler = wrapped(model, op=hvd.Adasum), torch.amp.GradScaler("cpu", 1024)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss(model, step) * (np.inf if step == hvd.rank() == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    train(twin, wrapped(twin, op=hvd.Adasum), loss, [0, 2])
    assert scaler.get_scale() == 512
    assert_same_weights(model, twin)
