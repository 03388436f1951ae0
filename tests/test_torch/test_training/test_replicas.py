"""The check that replicas are equal."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from harness.ranks import on

import hvd_tf.torch as hvd
from hvd_tf._core.training import replicas
from hvd_tf._torch.training import checksums, replica_check
from test_torch.models import assert_same_weights, loss, sgd, train, twins, whole_loss, wrapped

UNTIL_CHECKED = range(replicas.FIRST_CHECK)


@contextlib.contextmanager
def warned(*names, root=0):
    """The root warns once of just these parameters, and nothing else warns."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    text = replicas.REPAIRED.format(len(names), root, ", ".join(names))
    assert [str(w.message) for w in caught] == ([text] if names and hvd.rank() == root else [])


def are_equal(model, ranks=None):
    everyone = hvd.allgather_object([p.tolist() for p in model.parameters()])
    ranks = ranks or range(hvd.size())
    return all(everyone[rank] == everyone[ranks[0]] for rank in ranks)


def names_of(model):
    return [name for name, _ in model.named_parameters()]


@on(3, "2+1")
def test_check_replicas():
    model, _ = twins()
    hvd.check_replicas(model)
    model[2].weight.data.view(torch.int32)[3, 4] ^= hvd.rank() == 0
    with pytest.raises(RuntimeError, match=r"in 1 of their variables: 2.weight on rank 0\."):
        hvd.check_replicas(model)
    hvd.check_replicas({"scalar": torch.tensor(1).bfloat16(), "empty": torch.ones(0)})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("rows", [2, 1024])
def test_checksums_see_what_a_plain_sum_misses(dtype, rows):
    x, ones = torch.randn(rows, 512).to(dtype), torch.ones(rows, 512, dtype=dtype)
    variants = [x, -x, x.flip(0), x.roll(1), ones, 2 * ones, 0 * ones]
    assert len(set(checksums.of(variants).tolist())) == len(variants)
    assert checksums.of([x]) == checksums.of([x.t().contiguous().t()])


@on(2)
@pytest.mark.parametrize("options", [{}, {"op": hvd.Adasum}], ids=str)
def test_a_forgotten_broadcast_is_repaired_with_the_state(options):
    model, _ = twins(seed=hvd.rank())
    rate = 0.1 / (1 + hvd.rank())
    plain = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=0.1)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), **options)
    with warned(*names_of(model)):
        train(model, optimizer, loss, range(replicas.FIRST_CHECK + 2))
    assert are_equal(model)


@on(2)
@pytest.mark.parametrize("sharded", [False, True])
def test_the_root_wins_and_rounding_is_not_reported(sharded):
    model, twin = twins()
    optimizer = wrapped(model, sharded=sharded)
    train(model, optimizer, loss, UNTIL_CHECKED[:-1])
    optimizer.zero_grad()
    loss(model, UNTIL_CHECKED[-1]).backward()
    model[0].bias.data *= 1 + 1e-6 * hvd.rank()
    model[2].bias.data[3] = [model[2].bias[3].item(), torch.nan][hvd.rank()]
    with warned("2.bias"):
        optimizer.step()
    train(twin, sgd(twin), whole_loss, UNTIL_CHECKED)
    assert are_equal(model)
    assert_same_weights(model, twin)


@on(2)
def test_what_is_left_alone():
    model, _ = twins(seed=hvd.rank())
    with warned():
        train(model, wrapped(model, check_replicas=False), loss, UNTIL_CHECKED)
    assert not are_equal(model)

    model[0].requires_grad_(False)
    optimizer = wrapped(model)
    with warned():
        train(model, optimizer, loss, [0])
        hvd.broadcast_parameters(model[2].state_dict(), 1)
        train(model, optimizer, loss, UNTIL_CHECKED)
    assert are_equal(model[2]) and not are_equal(model[0])


@on(3)
def test_the_first_rank_of_a_process_set_is_its_root():
    others = hvd.add_process_set([1, 2])
    model, _ = twins(seed=hvd.rank())
    with warned(*names_of(model), root=1):
        train(model, wrapped(model, process_set=others), loss, UNTIL_CHECKED)
    hvd.remove_process_set(others)
    assert are_equal(model, [1, 2]) and not are_equal(model)


@on(2)
@pytest.mark.parametrize("options", [{}, {"op": hvd.Adasum}], ids=str)
def test_skipped_steps_and_an_optimizer_that_one_rank_builds_again(options):
    model, _ = twins(seed=hvd.rank())
    optimizer, scaler = wrapped(model, **options), torch.amp.GradScaler("cpu")
    with warned(*names_of(model)):
        for step in range(2 * replicas.FIRST_CHECK):
            if step == 3 and hvd.rank() == 0:
                optimizer = wrapped(model, **options)
            overflows = step == UNTIL_CHECKED[-1] and hvd.rank() == 1
            optimizer.zero_grad()
            scaler.scale(loss(model, step) * (torch.inf if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert are_equal(model)


@on(2)
@pytest.mark.parametrize("options", [{}, {"op": hvd.Adasum}], ids=str)
def test_a_check_waits_while_a_rank_has_joined(options):
    model, _ = twins()
    optimizer = wrapped(model, **options)
    with warned():
        train(model, optimizer, loss, range(2 + replicas.FIRST_CHECK * hvd.rank()))
        hvd.join()
    model[2].bias.data += hvd.rank()
    with warned("2.bias"):
        train(model, optimizer, loss, [0])
    assert are_equal(model)


@on(2)
@mock.patch.object(replicas, "PERIOD", 10)
def test_checks_recur():
    model, _ = twins()
    optimizer = wrapped(model)
    train(model, optimizer, loss, UNTIL_CHECKED)
    model[2].bias.data += hvd.rank()
    train(model, optimizer, loss, range(9))
    assert not are_equal(model)
    with warned("2.bias"):
        train(model, optimizer, loss, [0])
    assert are_equal(model)


@on(2)
@mock.patch.object(replicas, "PERIOD", 10)
@mock.patch.object(replica_check, "_PART_OF_A_TABLE", 8)
def test_later_checks_take_turns_on_a_table_with_sparse_gradients():
    torch.manual_seed(0)
    table = torch.nn.Embedding(6, 4, sparse=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(table.parameters(), 0.1))

    def run(steps):
        train(table, optimizer, lambda m, _: m(torch.tensor([hvd.rank()])).sum(), range(steps))

    run(replicas.FIRST_CHECK)
    table.weight.data[3] += hvd.rank()
    run(20)
    assert not are_equal(table)
    with warned("parameter 0"):
        run(10)
    assert are_equal(table)
