"""Loops that drop, repeat or never make a gradient, against one process on the whole batch."""

import functools
import warnings
from unittest import mock

import pytest
import torch
from harness.ranks import on
from torch.utils.checkpoint import checkpoint

import hvd_tf.torch as hvd
from hvd_tf._torch.ops import allreduce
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


def many_small():
    """One large parameter, and 43 small ones."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 80), torch.nn.Linear(80, 10)]
    return torch.nn.Sequential(*layers, *(torch.nn.LayerNorm(10) for _ in range(20)))


@on(2)
@pytest.mark.parametrize("groups, requests", [(None, 3), ([], 44)])
def test_many_small_gradients_share_a_request(groups, requests):
    model, twin = many_small(), many_small()
    optimizer = wrapped(model, groups=groups)
    train(model, optimizer, loss, [0])
    with mock.patch.object(allreduce, "start", wraps=allreduce.start) as start:
        train(model, optimizer, loss, [1])
    assert start.call_count == 1 + requests  # and the vote
    train(twin, sgd(twin), whole_loss, range(2))
    assert_same_weights(model, twin)


@on(2, "2+1")
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("frozen", [3, 30])  # 30 leaves that rank too few for a group
def test_small_gradients_that_one_rank_freezes_or_none_makes(frozen, sharded):
    model, twin = many_small(), many_small()
    optimizer, plain = wrapped(model, sharded=sharded), sgd(twin)
    for parameter in list(model.parameters())[1 : 1 + frozen]:
        parameter.requires_grad_(hvd.rank() > 0)
    for step in range(4):
        depth = 20 if step == 2 else 22
        train(model[:depth], optimizer, loss, [step])
        plain.zero_grad()
        for rank in range(hvd.size()):
            used = list(twin[:depth].parameters())
            used = used if rank else used[:1] + used[1 + frozen :]
            (loss(twin[:depth], step, [rank]) / hvd.size()).backward(inputs=used)
        plain.step()
    assert_same_weights(model, twin)


@on(2)
def test_a_change_of_small_gradients_before_synchronize_is_warned_of():
    model = many_small()
    model[0].requires_grad_(False)
    optimizer = wrapped(model)
    train(model, optimizer, loss, [0])
    loss(model, 1).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    with pytest.warns(UserWarning, match=r"call optimizer.synchronize\(\) first"):
        optimizer.step()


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


def embedded(rank, step):
    """Repeated ids, of which the last has no weight in every other step."""
    return torch.tensor([1, 1, 2 + rank, 1, 5]), torch.tensor([1.0, 2, 3, 4 + rank, 1 - step % 2])


def train_table(optimizer_class, wrap, ranks, clips):
    torch.manual_seed(0)
    table = torch.nn.Embedding(6, 2, sparse=True)
    optimizer = wrap(optimizer_class(table.parameters(), 0.1))
    for step in range(3):
        optimizer.zero_grad()
        ids, weights = map(torch.cat, zip(*(embedded(rank, step) for rank in ranks)))
        (table(ids).square().sum(1) @ weights / len(ranks)).backward()
        if clips:
            getattr(optimizer, "synchronize", list)()
            clip_rows(optimizer)
        skips = clips and len(ranks) == 1
        with optimizer.skip_synchronize() if skips else torch.enable_grad():
            optimizer.step()
    return table


def clip_rows(optimizer, *_):
    optimizer.param_groups[0]["params"][0].grad._values().clamp_(-1, 1)


class ClippingSGD(torch.optim.SGD):
    def step(self):
        clip_rows(self)
        super().step()


@on(2)
@pytest.mark.parametrize(
    "kind, sparse_as_dense, clips",
    [
        ("SGD", False, True),
        ("ClippingSGD", False, False),
        ("SparseAdam", False, False),
        ("SparseAdam", True, False),
    ],
)
def test_sparse_gradients_have_the_rows_of_one_process(kind, sparse_as_dense, clips):
    kind = getattr(torch.optim, kind, ClippingSGD)
    wrap = functools.partial(hvd.DistributedOptimizer, sparse_as_dense=sparse_as_dense)
    ours = train_table(kind, wrap, [hvd.rank()], clips)
    assert_same_weights(ours, train_table(kind, lambda x: x, range(2), clips))


@on(2)
def test_a_clipped_sum_is_not_summed_again():
    model, twin = twins()
    optimizer, plain = wrapped(model, op=hvd.Sum), sgd(twin)
    loss(model, 0).backward()
    optimizer.synchronize()
    (2 * whole_loss(twin, 0)).backward()
    for each, stepper in [(model, optimizer), (twin, plain)]:
        torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1)
        stepper.step()
    assert_same_weights(model, twin)
    optimizer.synchronize()
    model[2].bias.grad = model[2].bias.grad / 2
    with pytest.raises(RuntimeError, match="'2.bias' was replaced after synchronize"):
        optimizer.step()


@on(3)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_sum_over_one_set_is_summed_on_over_another(is_frozen):
    pair = hvd.add_process_set([0, 1])
    for sets in [(pair, hvd.global_process_set), (hvd.global_process_set, pair)]:
        weight = torch.zeros(1, requires_grad=True)
        optimizers = [
            hvd.DistributedOptimizer(torch.optim.SGD([weight]), op=hvd.Sum, process_set=each)
            for each in sets
        ]
        (weight * 10 ** hvd.rank()).backward()
        weight.requires_grad_(not is_frozen)
        for optimizer in optimizers:
            optimizer.synchronize()
        assert weight.grad == 111
    hvd.remove_process_set(pair)


@on(2)
def test_a_sparse_gradient_does_not_grow_with_each_reduction():
    table = torch.nn.Embedding(6, 1, sparse=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(table.parameters()))
    for _ in range(5):
        table(torch.tensor([1, 1])).sum().backward()
        optimizer.synchronize()
    assert table.weight.grad._values().tolist() == [[5], [5]]
    table.zero_grad(set_to_none=False)
    table(torch.tensor([1, 1])).sum().backward()
    optimizer.synchronize()
    assert table.weight.grad._values().tolist() == [[0.5]] * 4
