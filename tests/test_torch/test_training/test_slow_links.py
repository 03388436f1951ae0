"""`low_rank` and `sync_every`, against NumPy."""

import copy
import gc

import numpy as np
import pytest
import torch
from harness import slow_links as task
from harness.ranks import on

import hvd_tf.torch as hvd

each_case = pytest.mark.parametrize("rank, sync_every", task.CASES)


class Model:
    def __init__(self, rank, sync_every, scales=False, **options):
        self.weights = {k: torch.nn.Parameter(torch.tensor(x)) for k, x in task.start().items()}
        self.optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(self.weights.values(), task.RATE, task.MOMENTUM),
            self.weights.items(),
            **{**task.options(hvd, rank, sync_every), **options},
        )
        self.scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=2, enabled=scales)

    def train(self, steps, overflows=()):
        for step in steps:
            batch = task.batch(step, hvd.rank())
            loss = sum((x * torch.tensor(batch[k])).sin().sum() for k, x in self.weights.items())
            self.optimizer.zero_grad()
            self.scaler.scale(loss * (torch.inf if step in overflows else 1)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return self

    def values(self):
        return {name: weight.detach().numpy().copy() for name, weight in self.weights.items()}

    def result(self):
        hvd.join()
        return self.values()


def means_of(values):
    everyones = hvd.allgather_object(values)
    return {name: np.mean([each[name] for each in everyones], 0) for name in task.SHAPES}


@on(2, "2+1")
@each_case
def test_training_ends_on_combined_weights(rank, sync_every):
    actual = Model(rank, sync_every).train(range(10)).result()
    task.assert_right(actual, task.expected(range(10), rank, sync_every))


@on(2)
def test_overflows_and_changes_of_scale_leave_no_trace():
    model = Model(task.RANK, 1, scales=True).train(range(10), [3, 4] * hvd.rank())
    task.assert_right(model.result(), task.expected([0, 1, 2, 5, 6, 7, 8, 9], task.RANK))


@on(2)
def test_a_step_that_one_rank_skips_counts_towards_the_round():
    model = Model(None, 3, scales=True).train(range(3), [1] * hvd.rank())
    alone = Model(None, 9, scales=True).train(range(3), [1] * hvd.rank())
    task.assert_right(model.values(), means_of(alone.values()), 1e-6)
    hvd.join()


@on(2)
def test_a_step_under_autocast():
    with torch.autocast("cpu"):
        actual = Model(task.RANK, 1).train(range(10)).result()
    task.assert_right(actual, task.expected(range(10), task.RANK))


@on(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_gradient_of_low_rank_arrives_whole_even_after_one_of_zeros(dtype):
    """Its first rows are zero, which is where a basis for zeros would look."""
    grad = torch.outer(torch.arange(30) >= 10, torch.arange(20) / 16).to(getattr(torch, dtype))
    weight = torch.nn.Parameter(torch.zeros_like(grad))
    options = task.options(hvd, 2, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0), **options)
    for factor in 0, 2 * hvd.rank():
        optimizer.zero_grad()
        (weight * grad * factor).sum().backward()
        optimizer.step()
    torch.testing.assert_close(weight.detach(), -grad, atol=1e-5, rtol=1e-2)


@on(2)
def test_weights_that_are_loaded_during_a_round_are_not_approximated():
    model = Model(task.RANK, 3).train(range(4))
    with torch.no_grad():
        for name, weight in model.weights.items():
            weight.copy_(5 * torch.tensor(task.start()[name]))
    means = means_of(model.train([4]).values())
    task.assert_right(model.result(), means, 1e-6)


@on(2)
def test_changes_in_16_bits():
    actual = Model(None, 3, compression=hvd.Compression.fp16).train(range(10)).result()
    exact = task.expected(range(10), None, 3)
    task.assert_right(actual, exact, 2e-3)
    assert np.abs(actual["kernel"] - exact["kernel"]).max() > 1e-5


@on(2)
@pytest.mark.parametrize("rank", [None, task.RANK])
@pytest.mark.parametrize("steps", [5, 8])
def test_ranks_with_unequal_data(rank, steps):
    """With 5, both are in the same round when they join. With 8, rank 0 has missed one."""
    models = [Model(rank, 3), Model(rank, 3)]
    for step in range(steps if hvd.rank() else 4):
        for model in models:
            model.train([step])
    own = models[0].values()
    hvd.join()
    wanted = means_of(own) if steps == 5 else hvd.broadcast_object(own, 1)
    for model in models:
        values = model.values()
        approximated = {name: values[name] for name in task.MATRICES if rank and steps == 5}
        task.assert_right(values, {**wanted, **approximated}, 1e-6)
        state = [x["momentum_buffer"].tolist() for x in model.optimizer.state.values()]
        assert state == hvd.broadcast_object(state, 1)
        values = model.train(range(6)).values()
        task.assert_right(values, values)


@on(2)
def test_the_state_is_a_plain_optimizers():
    model = Model(task.RANK, 3).train(range(7))
    hvd.join()
    plain = torch.optim.SGD(model.weights.values(), 1.0, 0.1)
    plain.load_state_dict(copy.deepcopy(model.optimizer.state_dict()))
    assert all(set(each) == {"momentum_buffer"} for each in plain.state.values())
    assert plain.state_dict()["param_groups"] == model.optimizer.state_dict()["param_groups"]


@on("2+1")
@pytest.mark.parametrize("rank, sync_every, gain", [(4, 1, 30), (None, 8, 7), (4, 8, 200)])
def test_fewer_bytes_cross_the_link(rank, sync_every, gain):
    weight = torch.nn.Parameter(torch.ones(512, 512))
    options = task.options(hvd, rank, sync_every)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 0.1), **options)
    for _ in range(2):  # the first round travels whole
        before = task.bytes_sent()
        for _ in range(16):
            optimizer.zero_grad()
            (weight * torch.randn_like(weight)).sum().backward()
            optimizer.step()
    assert 0 < task.bytes_sent() - before < 16 * 4 * 512**2 / gain


@on(2)
def test_a_loop_that_ends_in_a_round_without_a_join_is_reported():
    with pytest.warns(UserWarning, match=r"the last 2 updates were never combined.*hvd\.join\(\)"):
        Model(None, 3).train(range(5))
        gc.collect()
        Model(None, 3)  # a new optimizer clears away what is left of the old
        gc.collect()


@on(2)
def test_ranks_that_disagree_on_the_period_are_told():
    model = Model(None, 2 + hvd.rank())
    with pytest.raises(hvd.HorovodInternalError, match="sync_every=3, and others sync_every=2"):
        model.train(range(3))
    del model
    gc.collect()


@on(2)
@pytest.mark.parametrize("order", ["synchronize first", "unscale first", "synchronize twice"])
def test_recipes_that_synchronize_under_a_loss_scale(order):
    model = Model(task.RANK, 1, scales=True)
    optimizer, scaler = model.optimizer, model.scaler
    calls = [optimizer.synchronize, lambda: scaler.unscale_(optimizer)]
    calls = {"unscale first": calls[::-1], "synchronize twice": [calls[0], *calls]}.get(
        order, calls
    )

    def step(_, take_step=scaler.step):
        for call in calls:
            call()
        with optimizer.skip_synchronize():
            take_step(optimizer)

    scaler.step = step
    task.assert_right(model.train(range(8)).values(), task.expected(range(8), task.RANK))


@on(2)
@pytest.mark.parametrize("steps", [2, 6])
def test_a_join_combines_every_optimizer_on_a_shared_trunk(steps):
    if hvd.rank() == 0:  # as when it has built its model twice
        hvd.DistributedOptimizer(torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1))
    torch.manual_seed(0)
    trunk, *heads = (torch.nn.Linear(3, 3) for _ in range(3))
    models = [torch.nn.Sequential(trunk, head) for head in heads]
    rules = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    optimizers = [hvd.DistributedOptimizer(rule, sync_every=4) for rule in rules]
    optimizers[1].register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
    for _ in range(steps):
        for model, optimizer in zip(models, optimizers):
            optimizer.zero_grad()
            model(torch.full([3], hvd.rank() + 1.0)).square().sum().backward()
            optimizer.step()
    weights = [layer.weight for layer in (trunk, *heads)]
    means = [hvd.allreduce(weight.detach()) for weight in weights]
    hvd.join()
    torch.testing.assert_close(weights, means)


@on(2)
def test_lbfgs_is_refused():
    plain = torch.optim.LBFGS([torch.nn.Parameter(torch.ones(9, 9))])
    with pytest.raises(ValueError, match=r"low_rank\(2\) cannot go with LBFGS"):
        hvd.DistributedOptimizer(plain, **task.options(hvd, 2, 1))
