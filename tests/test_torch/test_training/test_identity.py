"""Optimizers find their counterparts, whatever else a rank has built."""

import copy
import threading

import pytest
from harness.launch import TESTS, run
from harness.ranks import on

import hvd_tf.torch as hvd
from test_torch.models import (
    assert_same_weights,
    loss,
    sgd,
    train,
    twins,
    whole_loss,
    wrapped,
)


@on(2)
@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("after_steps", [0, 2])
def test_one_rank_builds_its_optimizer_again(with_model, after_steps):
    model, twin = twins()
    first = optimizer = wrapped(model)
    train(model, first, loss, range(after_steps))
    if hvd.rank() == 0:
        model = copy.deepcopy(model) if with_model else model
        optimizer = wrapped(model)
        optimizer.load_state_dict(first.state_dict())
    train(model, optimizer, loss, range(after_steps, 5))
    train(twin, sgd(twin), whole_loss, range(5))
    assert_same_weights(model, twin)


@on(3)
def test_the_id_of_a_process_set_is_reused():
    for ranks in ([0, 1], [1, 2]):
        members = hvd.add_process_set(ranks)
        model, twin = twins()
        train(model, wrapped(model, process_set=members), loss)
        whose = ranks if members.included() else None
        train(twin, sgd(twin), lambda m, step, whose=whose: loss(m, step, whose))
        hvd.remove_process_set(members)
        assert_same_weights(model, twin)


def test_a_second_init():
    assert run(2, [TESTS / "programs" / "torch_faults.py", "starts_twice"]).count("matches") == 2


def named(model, prefix):
    return hvd.DistributedOptimizer(sgd(model), model.named_parameters(prefix))


def in_threads(works):
    """Rank 1 starts them in the opposite order, each once the one before has reached `ready`."""
    errors, ready = [], threading.Semaphore(0)

    def serve(work):
        try:
            work(ready.release)
        except hvd.HorovodInternalError as error:
            errors.append(str(error))

    threads = [threading.Thread(target=serve, args=[w], name=n) for n, w in zip("ab", works)]
    for thread in threads[:: -1 if hvd.rank() else 1]:
        thread.start()
        assert ready.acquire(timeout=60)
    for thread in threads:
        thread.join()
    return errors


@on(2)
@pytest.mark.parametrize("case", ["built before", "named apart", "ambiguous"])
def test_two_models_in_threads_that_arrive_in_opposite_orders(case):
    pairs, both_built = [twins(seed) for seed in range(2)], threading.Barrier(2)

    def work_for(index):
        model = pairs[index][0]
        prefix = f"{case} {index}" if case == "named apart" else case
        before = named(model, prefix) if case == "built before" else None

        def work(ready):
            optimizer = before or named(model, prefix)
            ready()
            both_built.wait(60)
            train(model, optimizer, loss)

        return work

    errors = in_threads(map(work_for, range(2)))
    assert len(errors) == 2 * (case == "ambiguous")
    assert all("different names in named_parameters" in error for error in errors)
    for model, twin in pairs:
        train(twin, sgd(twin), whole_loss, range(0 if errors else 4))
        assert_same_weights(model, twin)


@on(2)
def test_namesakes_that_step_in_opposite_orders_are_refused():
    optimizers = [named(model, "namesake") for model in twins()]
    with pytest.raises(hvd.HorovodInternalError, match="'namesake.0.weight'.*different orders"):
        optimizers[hvd.rank()].step()


@on(2)
@pytest.mark.parametrize("is_at_once", [False, True])
def test_ranks_build_different_namesakes_again(is_at_once):
    models, plain = map(list, zip(twins(0), twins(1)))
    optimizers = [named(model, f"rebuilt {is_at_once}") for model in models]
    # By rank, the steps before which it builds a model again, and which model.
    plan = [{1: 0, 4: 1}, {1: 1, 4: 0} if is_at_once else {2: 1, 5: 0}][hvd.rank()]
    for step in range(7):
        if step in plan:
            index = plan[step]
            models[index], state = copy.deepcopy(models[index]), optimizers[index].state_dict()
            optimizers[index] = named(models[index], f"rebuilt {is_at_once}")
            optimizers[index].load_state_dict(state)
        for index in range(2):
            train(models[index], optimizers[index], loss, [step])
    for model, twin in zip(models, plain):
        train(twin, sgd(twin), whole_loss, range(7))
        assert_same_weights(model, twin)


@on(2)
@pytest.mark.parametrize("other", ["paired", "new"])
def test_a_namesake_cannot_take_the_turn_of_a_model_that_exists(other):
    models = twins()
    optimizers = [named(model, other) for model in models]
    for index in range(2 if other == "paired" else 1):
        train(models[index], optimizers[index], loss, [0])
    optimizers[0].zero_grad()
    optimizers[1].zero_grad()
    with pytest.raises(hvd.HorovodInternalError, match="different orders"):
        optimizers[hvd.rank()].step()
