"""Loops that drop, repeat or never make a gradient, against one process on the whole batch."""

import warnings

import pytest
import torch
from harness.ranks import on
from torch.utils.checkpoint import checkpoint

import hvd_tf.torch as hvd
from test_torch.models import assert_same_weights, loss, sgd, train, twins, whole_loss, wrapped


def compare(program, tolerance=1e-5):
    """The program takes a model, what wraps an optimizer, and the loss."""
    model, twin = twins()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        program(model, hvd.DistributedOptimizer, loss)
    program(twin, lambda optimizer: optimizer, whole_loss)
    assert_same_weights(model, twin, tolerance)


@on(2)
@pytest.mark.parametrize("passes", [1, 2])
def test_gradients_leave_during_the_last_backward_pass(passes):
    class Counting(hvd.Compression.none):
        @staticmethod
        def compress(tensor):
            sent.append(tensor.shape)
            return tensor, None

    model, _ = twins()
    optimizer = wrapped(model, compression=Counting, backward_passes_per_step=passes)
    for step in range(3):
        sent = []
        for _ in range(passes):
            assert not sent
            loss(model, step).backward()
        assert len(sent) == (4 if step else 0)  # the first step pairs the optimizers up
        optimizer.step()
        assert len(sent) == 4


@on(2, "2+1")
@pytest.mark.parametrize("by", ["optimizer", "model"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gan_with_a_skipped_batch(by, set_to_none):
    def program(model, wrap, loss_of):
        parts = {part: wrap(sgd(part)) for part in (model[0], model[2])}
        for step in range(5):
            for part, optimizer in parts.items():  # each loss reaches the other part too
                (optimizer if by == "optimizer" else part).zero_grad(set_to_none)
                loss_of(model, step).backward()
                if part is model[2]:
                    loss_of(model, step + 1).backward()
                if step != 2:
                    optimizer.step()

    compare(program)


@on(2, "2+1")
def test_one_rank_drops_a_batch_that_the_others_keep():
    model, twin = twins()
    optimizer = wrapped(model)
    for step in range(3):
        optimizer.zero_grad()
        if hvd.rank() == 0:
            (100 * loss(model, 9)).backward()
            hvd.barrier()
            optimizer.zero_grad()
        loss(model, step).backward()
        if hvd.rank() != 0:
            hvd.barrier()
        optimizer.step()
    train(twin, sgd(twin), whole_loss, range(3))
    assert_same_weights(model, twin)


@on(2)
def test_a_parameter_that_no_rank_used_stays_as_it_is():
    def program(model, wrap, loss_of):
        optimizer = wrap(torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0.5))
        for step in range(5):
            train(model[: 3 if step in (1, 4) else 1], optimizer, loss_of, [step])
            assert (model[2].weight.grad is None) == (step not in (1, 4))

    compare(program)


@on(2)
def test_a_block_used_twice_under_reentrant_checkpointing():
    def program(model, wrap, loss_of):
        def forward(x):
            x = x.requires_grad_()
            return model[1:](sum(checkpoint(model[0], x * k, use_reentrant=True) for k in (1, 2)))

        train(forward, wrap(sgd(model)), loss_of)

    compare(program)


EDITS = {
    "grad": lambda p: p.grad.div_(4),
    "data": lambda p: p.grad.data.div_(4),
    "new data": lambda p: setattr(p.grad, "data", p.grad / 4),
    "foreach": lambda p: torch._foreach_div_([p.grad.data], 4),
    "numpy": lambda p: p.grad.numpy().__itruediv__(4),
}


@on(2)
@pytest.mark.parametrize("edit", EDITS)
def test_a_change_before_synchronize_is_kept_and_warned_of(edit):
    model, twin = twins()
    optimizer = wrapped(model)
    train(model, optimizer, loss, [0])
    optimizer.zero_grad()
    loss(model, 1).backward()
    hvd.barrier()  # so that the early allreduces have read the gradients
    for parameter in model.parameters():
        EDITS[edit](parameter)
    with pytest.warns(UserWarning, match=r"call optimizer.synchronize\(\) first"):
        optimizer.step()
    train(twin, sgd(twin), lambda m, step: whole_loss(m, step) / 4**step, range(2))
    assert_same_weights(model, twin)


@on(2)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_alias_that_was_only_read_gets_the_reduced_gradient(set_to_none):
    def program(model, wrap, loss_of):
        model.insert(2, torch.nn.Linear(32, 40_000))  # large enough for the pool
        model.insert(3, torch.nn.AdaptiveAvgPool1d(32))
        torch.nn.init.constant_(model[2].weight, 0.01)
        torch.nn.init.zeros_(model[2].bias)
        optimizer = wrap(sgd(model))
        for step in range(4):
            optimizer.zero_grad(set_to_none)
            loss_of(model, step).backward()
            aliases = [p.grad.data for p in model.parameters() if step > 1]
            assert all(alias.norm().isfinite() for alias in aliases)
            optimizer.step()
            assert all(alias.equal(p.grad) for alias, p in zip(aliases, model.parameters()))

    compare(program)


@on(2)
def test_gradients_stay_in_a_scripts_flat_buffer():
    model, twin = twins()
    sizes = [p.numel() for p in model.parameters()]
    flat, optimizer = torch.zeros(sum(sizes)), wrapped(model)
    for parameter, part in zip(model.parameters(), flat.split(sizes)):
        parameter.grad = part.view_as(parameter)
    for step in range(3):
        flat.zero_()
        loss(model, step).backward()
        optimizer.step()
    train(twin, sgd(twin), whole_loss, range(3))
    torch.testing.assert_close(flat, torch.cat([p.grad.flatten() for p in twin.parameters()]))


@on(2)
def test_a_dropped_batch_does_not_outlive_a_join():
    model, twin = twins()
    optimizer, plain = wrapped(model), sgd(twin)
    for _ in range(2):
        train(model, optimizer, loss, range(2))
        if hvd.rank() == 0:
            loss(model, 9).backward()
        else:
            train(model, optimizer, loss, [2])
        hvd.join()
        hvd.broadcast_parameters(model.parameters(), 1)
        hvd.broadcast_optimizer_state(optimizer, 1)
        train(twin, plain, whole_loss, range(2))
        train(twin, plain, lambda m, step: loss(m, step, [1]) / 2, [2])
    assert_same_weights(model, twin)


@on(2)
def test_optimizers_that_are_gone_do_not_hold_up_a_join():
    model, _ = twins()
    optimizer = wrapped(model)
    train(model, optimizer, loss, [0])
    model[2 * hvd.rank()].weight.sum().backward()  # each rank starts what the other never will
    del optimizer
    assert hvd.join() in (0, 1)
