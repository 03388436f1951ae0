"""After join, the ranks that ran out of data have what the others trained."""

import copy
import gc
import weakref

import pytest
import torch
from harness.ranks import on
from torch import nn

import hvd_tf.torch as hvd
from test_torch.models import assert_same_weights, loss, sgd, train, twins, whole_loss, wrapped
from test_torch.test_training.test_identity import named


def of_those_left(counts):
    """One process's loss, when each rank has so many batches."""

    def loss_of(model, step):
        left = [rank for rank, count in enumerate(counts) if step < count]
        return loss(model, step, left) * len(left) / len(counts)

    return loss_of


def assert_same_as_on(rank, value):
    torch.testing.assert_close(value, hvd.broadcast_object(value, rank), rtol=0, atol=0)


@on(3)
@pytest.mark.parametrize("counts", [(1, 2, 4), (0, 4, 0), (4, 1, 4)], ids=str)
def test_training_goes_on_as_in_one_process(counts):
    def run(model, wrap, rounds):
        plain = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
        schedule = torch.optim.lr_scheduler.LambdaLR(plain, lambda step: 0.8**step)
        optimizer = wrap(plain)
        scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=3)
        for loss_of, count, end in rounds:
            for step in range(count):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, step)).backward()
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
            with torch.inference_mode():
                end()
        return scaler.get_scale()

    model, twin = twins()
    rounds = [(loss, counts[hvd.rank()], hvd.join), (loss, 2, hvd.join)] * 2
    scale = run(model, hvd.DistributedOptimizer, rounds)
    assert scale == run(
        twin, lambda x: x, [(of_those_left(counts), 4, list), (whole_loss, 2, list)] * 2
    )
    assert_same_weights(model, twin)


@on(2)
@pytest.mark.parametrize("op", ["Average", "Adasum"])
def test_buffers_follow_and_what_is_a_ranks_own_stays(op):
    model, other = twins()[0], nn.BatchNorm1d(2)
    model.insert(1, nn.BatchNorm1d(32, affine=False))
    model.register_buffer("unsaved", torch.zeros(1), persistent=False)
    model[0].bias.requires_grad_(False)
    own = [model.unsaved, model[0].bias, other.running_mean]
    for tensor in own:
        tensor.fill_(hvd.rank())
    wrapper = nn.Sequential(model) if hvd.rank() else model
    optimizer = wrapped(model, op=getattr(hvd, op), check_replicas=False)
    train(wrapper, optimizer, loss, range(3 * hvd.rank()))
    hvd.join()
    assert model[1].num_batches_tracked == 3
    assert all((tensor == hvd.rank()).all() for tensor in own)
    assert_same_as_on(1, [model[0].weight, model[1:].state_dict(), optimizer.state_dict()["state"]])


@on(2)
def test_buffers_follow_when_two_optimizers_share_a_layer():
    model = nn.BatchNorm1d(2)
    optimizers = [hvd.DistributedOptimizer(torch.optim.SGD([p], 0.1)) for p in model.parameters()]
    for _ in range(1 + 2 * hvd.rank()):
        model(torch.eye(2)).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    hvd.join()
    assert model.num_batches_tracked == 3
    assert_same_as_on(1, model.state_dict())


@on(2)
def test_a_join_after_equal_steps_changes_nothing():
    model, _ = twins(seed=hvd.rank())
    train(model, wrapped(model), loss)
    before = model[0].weight.clone()
    hvd.join()
    assert torch.equal(model[0].weight, before)


@on(3)
def test_the_model_of_a_process_set_is_not_touched():
    pair = hvd.add_process_set([0, 1])
    (common, common_twin), (model, twin) = twins(), twins()
    optimizers = wrapped(model, process_set=pair), wrapped(common)
    train(model, optimizers[0], loss)
    train(common, optimizers[1], loss, range(hvd.rank()))
    assert hvd.join() == 2
    hvd.remove_process_set(pair)
    train(twin, sgd(twin), lambda m, step: loss(m, step, pair.ranks if pair.included() else [2]))
    train(common_twin, sgd(common_twin), of_those_left((0, 1, 2)), range(2))
    assert_same_weights(model, twin)
    assert_same_weights(common, common_twin)


@on(2)
@pytest.mark.parametrize("first", [0, 1])
def test_unnamed_optimizers_that_are_built_again_or_dropped(first):
    def run(model, wrap, loss_of, count):
        kept = wrap(sgd(model[0]))
        for step in range(count):
            if step != 1:
                dropped = wrap(sgd(model[2]))
            model.zero_grad()
            loss_of(model, step).backward()
            kept.step()
            dropped.step()
        return kept, wrap(sgd(model[2]))

    model, twin = twins()
    counts = first, 4
    kept, _ = run(model, hvd.DistributedOptimizer, loss, counts[hvd.rank()])
    gc.collect()
    hvd.join()
    plain, _ = run(twin, lambda x: x, of_those_left(counts), 4)
    assert_same_weights(model, twin)
    torch.testing.assert_close(kept.state_dict()["state"], plain.state_dict()["state"])


@on(2)
def test_a_model_outlives_its_optimizer_and_nothing_keeps_it_alive():
    model, twin = twins()
    train(model, wrapped(model, groups=[list(model.parameters())]), loss, range(1 + 2 * hvd.rank()))
    gc.collect()
    hvd.join()
    train(twin, sgd(twin), of_those_left((1, 3)), range(3))
    assert_same_weights(model, twin)
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


@on(2)
def test_a_rank_that_cannot_tell_where_the_weights_belong():
    model, _ = twins()
    optimizer = hvd.DistributedOptimizer(sgd(model[0]))
    train(model, optimizer, loss, [0])
    if hvd.rank():
        optimizer.add_param_group({"params": model[2].parameters()})
        train(model, optimizer, loss, [1])
    with pytest.raises(hvd.HorovodInternalError, match="rank 0 up to date.*other parameters"):
        hvd.join()


def rebuilt(model, optimizer, prefix):
    model = copy.deepcopy(model)
    successor = named(model, prefix)
    successor.load_state_dict(optimizer.state_dict())
    optimizer.cycle = optimizer  # so that only the garbage collector frees the old model
    return model, successor


@on(2)
@pytest.mark.parametrize("case", ["by the trainer", "by the other", "in the place of another"])
def test_a_model_that_is_built_again_before_the_join(case):
    (model, twin), (other, other_twin) = twins(), twins(seed=1)
    if case == "in the place of another" and hvd.rank() == 0:
        named(twins()[0], case)  # now `other` is the third of three, as rank 1's new model will be
    optimizer, others = named(model, case), named(other, case)
    train(model, optimizer, loss, [0])
    train(other, others, loss, [0])
    if hvd.rank() == (case != "by the other"):
        model, optimizer = rebuilt(model, optimizer, case)
    train(model, optimizer, loss, [1, 2] * hvd.rank())
    hvd.join()
    plain = sgd(twin)
    train(twin, plain, of_those_left((1, 3)), range(3))
    train(other_twin, sgd(other_twin), whole_loss, [0])
    assert_same_weights(model, twin)
    assert_same_weights(other, other_twin)
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


@on(2)
@pytest.mark.parametrize("cause", ["fewer like it than rank 1", "several like it"])
def test_a_model_that_is_built_again_and_has_no_clear_counterpart(cause):
    pairs = [(model, named(model, cause)) for model in twins()]
    for pair in pairs:
        train(*pair, loss, [0])
    del pair
    if hvd.rank():
        pairs = [*(pairs if "fewer" in cause else []), *(rebuilt(*x, cause) for x in pairs)]
        train(*pairs[-1], loss, [1])
    with pytest.raises(hvd.HorovodInternalError, match=f"rank 0 up to date.*{cause}"):
        hvd.join()
