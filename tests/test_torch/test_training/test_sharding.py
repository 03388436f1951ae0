"""sharded=True on each rank's share of the batch, against one process on the whole batch."""

import io
import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from harness.ranks import on
from torch import nn, optim

import hvd_tf.torch as hvd
from hvd_tf._torch.training import sharding
from test_torch.models import assert_same_weights, loss, train, whole_loss


class Model(nn.Sequential):
    """It has odd sizes, a scalar, and a convolution that is not contiguous."""

    def __init__(self):
        torch.manual_seed(0)
        layers = [nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 33, 3), nn.Tanh(), nn.Flatten()]
        super().__init__(*layers, nn.Linear(132, 37), nn.Tanh(), nn.Linear(37, 10))
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.double().to(memory_format=torch.channels_last)

    def forward(self, x):
        return super().forward(x.double()) * self.scale


def pair(make=lambda weights: optim.Adam(weights, 0.01), **options):
    """A sharded model and optimizer, and plain ones."""
    model, twin = Model(), Model()
    sharded = hvd.DistributedOptimizer(
        make(model.parameters()), model.named_parameters(), sharded=True, **options
    )
    return (model, sharded), (twin, make(twin.parameters()))


def assert_match(ours, plain, tolerance=1e-8):
    assert_same_weights(ours[0], plain[0], tolerance)
    hvd.check_replicas(ours[0])
    torch.testing.assert_close(
        ours[1].state_dict()["state"], plain[1].state_dict()["state"], atol=tolerance, rtol=0
    )


def saved(pair):
    file = io.BytesIO()
    torch.save([each.state_dict() for each in pair], file)
    return file.getvalue()


def load(pair, data):
    for each, state in zip(pair, torch.load(io.BytesIO(data))):
        each.load_state_dict(state)


@on(1, 3, "2+1")
def test_every_known_rule():
    rules = [(kind, {}) for kind in sharding._ELEMENTWISE] + [
        (optim.SGD, dict(momentum=0.9, nesterov=True, weight_decay=0.1)),
        (optim.AdamW, dict(fused=True, amsgrad=True)),
        (optim.RMSprop, dict(foreach=True, centered=True, momentum=0.5)),
        (type("Subclass", (optim.Adam,), {}), {}),
    ]
    for kind, settings in rules:
        ours, plain = pair(lambda weights: kind(weights, 0.01, **settings))  # noqa: B023
        train(*ours, loss)
        train(*plain, whole_loss)
        assert_match(ours, plain)


@on(2, "2+2")
def test_accumulation_a_scheduler_and_clipping_in_some_steps():
    def run(model, optimizer, loss_of):
        schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for step, clips in enumerate([False, False, False, True, True, False, False, True]):
            optimizer.zero_grad()
            for part in 0, 1:
                loss_of(model, 2 * step + part).backward()
            if clips:
                getattr(optimizer, "synchronize", list)()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with getattr(optimizer, "skip_synchronize" * clips, torch.enable_grad)():
                optimizer.step()
            schedule.step()

    ours, plain = pair(backward_passes_per_step=2, groups=2, gradient_predivide_factor=2)
    run(*ours, loss)
    run(*plain, whole_loss)
    assert_match(ours, plain)


@on(2)
def test_compression_and_a_hook_that_reads_the_gradients():
    class Doubling:
        compress = staticmethod(lambda x: (x * 2, x.shape))
        decompress = staticmethod(lambda x, shape: x.view(shape) / 2)

    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)

    for compression, hook, tolerance in [
        (hvd.Compression.fp16, None, 1e-3),
        (Doubling, None, 1e-8),
        (hvd.Compression.none, clip, 1e-8),
    ]:
        ours, plain = pair(lambda weights: optim.SGD(weights, 0.1, 0.9), compression=compression)
        for (model, optimizer), loss_of in (ours, loss), (plain, whole_loss):
            hook and optimizer.register_step_pre_hook(hook)
            train(model, optimizer, loss_of)
        assert_match(ours, plain, tolerance)


@on(3, "2+2")
def test_one_rank_saves_and_any_job_goes_on():
    ours, plain = pair()
    train(*ours, loss)
    # The peers are in their next step while rank 0 saves.
    data = saved(ours) if hvd.rank() == 0 else None
    train(*ours, loss, [4])
    hvd.broadcast_optimizer_state(ours[1], 0)  # from the shared memory itself
    train(*ours, loss, [5])
    data = hvd.broadcast_object(data)
    train(*plain, whole_loss, range(8))

    alone = pair()[1]
    load(alone, data)
    train(*alone, whole_loss, range(4, 8))
    assert_match(alone, plain)

    if hvd.rank() == 0:  # over a state that is already shared
        load(ours, data)
    hvd.broadcast_parameters(ours[0].state_dict(), 0)
    hvd.broadcast_optimizer_state(ours[1], 0)
    train(*ours, loss, range(4, 8))
    assert_match(ours, plain)
    assert_match((ours[0], pickle.loads(pickle.dumps(ours[1]))), plain)

    two = hvd.add_process_set([0, 2])
    if two.included():
        smaller, _ = pair(process_set=two)
        load(smaller, data)
        train(*smaller, whole_loss, range(4, 8))
        assert_same_weights(smaller[0], plain[0], 1e-8)
    hvd.remove_process_set(two)


@on(3)
def test_the_host_holds_one_copy_of_the_state():
    def shared_bytes():
        sizes = re.findall(
            r"memfd:hvd_tf.*?\nPss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S
        )
        return hvd.allreduce(torch.tensor(sum(map(int, sizes)) * 1024), op=hvd.Sum).item()

    # The engine's own segment counts too, so its pages must have been touched before.
    for collective in (hvd.allreduce, hvd.reducescatter, hvd.allgather) * 2:
        collective(torch.ones(2**22))
    torch.manual_seed(0)
    model = nn.Linear(1000, 1000)
    optimizer = hvd.DistributedOptimizer(optim.Adam(model.parameters()), sharded=True)
    before = shared_bytes()
    train(model, optimizer, lambda m, _: m(torch.ones(1000)).sum())
    assert optimizer.state_dict()["state"][0]["exp_avg"].shape == model.weight.shape
    assert optimizer.state.is_stored(model.weight)  # saving leaves no copy behind
    assert 0.95 < (shared_bytes() - before) / (2 * model.weight.nbytes) < 1.05
    del optimizer
    assert shared_bytes() - before < 2**20


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual["state"], expected["state"], atol=1e-8, rtol=0)


def states_by_step(steps):
    """Those of one process, by the number of steps taken."""
    model, optimizer = pair()[1]
    states = [None]
    for step in range(steps):
        train(model, optimizer, whole_loss, [step])
        states.append(pickle.loads(pickle.dumps(optimizer.state_dict())))
    return states


@on(2)
def test_a_state_dict_is_the_scripts_own(tmp_path):
    ours, _ = pair()
    expected = states_by_step(6)
    train(*ours, loss, range(2))
    sent, loaded = ours[1].state_dict(), ours[1].state_dict()
    for state in sent["state"].values():
        for tensor in state.values():
            tensor.share_memory_()  # as a torch.multiprocessing queue does
    other = pair()[1]
    other[1].load_state_dict(loaded)
    train(*other, whole_loss, [9])
    train(*ours, loss, range(2, 4))
    assert_same_state(sent, expected[2])
    assert_same_state(ours[1].state_dict(), expected[4])

    path, (reader, writer) = tmp_path / str(hvd.rank()), os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.read(reader, 1)
            path.write_bytes(pickle.dumps(dict(ours[1].state[ours[0][4].weight])))
        finally:
            os._exit(0)
    train(*ours, loss, range(4, 6))
    os.write(writer, b"!")
    os.waitpid(child, 0)
    for end in reader, writer:
        os.close(end)
    torch.testing.assert_close(pickle.loads(path.read_bytes()), expected[4]["state"][3])
    assert_same_state(ours[1].state_dict(), expected[6])


@on(2)
def test_a_thread_saves_whole_steps():
    ours, _ = pair()
    expected = states_by_step(12)
    train(*ours, loss, [0])
    with ThreadPoolExecutor(1) as saver:
        saves = []
        for step in range(1, 12):
            saves += [saver.submit(ours[1].state_dict) for _ in range(4 * (hvd.rank() == 0))]
            train(*ours, loss, [step])
    for state in (each.result() for each in saves):
        assert_same_state(state, expected[int(state["state"][0]["step"])])


@on(2)
def test_edits_of_the_state_count_once():
    ours, plain = pair()
    for (model, optimizer), loss_of in (ours, loss), (plain, whole_loss):
        for step in range(4):
            train(model, optimizer, loss_of, [step])
            optimizer.state[model[4].weight]["exp_avg"][3:].mul_(0.5)
            if step == 1:
                for state in optimizer.state.values():
                    state["exp_avg_sq"].add_(1e-3)
                del optimizer.state[model[1].weight]
    assert_match(ours, plain)


@on(2)
@pytest.mark.parametrize("through_data", [False, True])
def test_weights_that_one_rank_loads_later_are_not_mixed_with_the_others(through_data):
    (model, optimizer), plain = pair()
    train(model, optimizer, loss)
    if hvd.rank() == 0 and through_data:
        for parameter, value in zip(model.parameters(), plain[0].parameters()):
            parameter.data.copy_(value)
    elif hvd.rank() == 0:
        model.load_state_dict(plain[0].state_dict())
    with pytest.raises(hvd.HorovodInternalError, match="checksum .*broadcast it"):
        train(model, optimizer, loss)
    hvd.broadcast_parameters(model.state_dict(), 0)
    assert_same_weights(model, plain[0], 0)


@on(2)
def test_refusals():
    model = Model()
    for optimizer, options, words in [
        (optim.Adafactor(model.parameters()), {}, "Adafactor, which may need whole variables"),
        (type("Lamb", (optim.Adam,), {"step": lambda self: 0})(model.parameters()), {}, "Lamb"),
        (optim.SGD(model.parameters(), differentiable=True), {}, "differentiable=True"),
        (optim.SGD(model.parameters()), {"op": hvd.Adasum}, "not Adasum"),
    ]:
        with pytest.raises(ValueError, match=words):
            hvd.DistributedOptimizer(optimizer, sharded=True, **options)

    (model, optimizer), plain = pair()
    model[4].weight.data[0, 0] += hvd.rank()
    with pytest.raises(hvd.HorovodInternalError, match="4.weight with checksum .*broadcast it"):
        train(model, optimizer, loss)
    hvd.broadcast_parameters(model.state_dict(), 0)
    train(model, optimizer, loss)
    loss(model, 0).backward()
    with pytest.raises(RuntimeError, match="needs a synchronize"), optimizer.skip_synchronize():
        optimizer.step()
    kept = optimizer.state[model[4].weight]["exp_avg"]
    train(model, optimizer, loss, [4])
    kept.zero_()
    with pytest.raises(RuntimeError, match="'exp_avg' of '4.weight' was changed through a tensor"):
        optimizer.step()
    train(model, optimizer, loss, [5])
    train(*plain, whole_loss, range(6))
    assert_match((model, optimizer), plain)

    if hvd.rank() == 0:
        with pytest.raises(hvd.HorovodInternalError, match=r"Rank 1 has called join\(\)"):
            train(model, optimizer, loss)
    hvd.join()


@on(2)
def test_a_memory_format_may_change_but_not_differ():
    (model, optimizer), plain = pair()
    for first, memory_format in enumerate([torch.contiguous_format, torch.channels_last] * 2):
        train(model.to(memory_format=memory_format), optimizer, loss, [first])
    train(*plain, whole_loss)
    assert_match((model, optimizer), plain)
    if hvd.rank():
        model[1].weight.data = model[1].weight.data.contiguous()
    with pytest.raises(hvd.HorovodInternalError, match="with strides"):
        train(model, optimizer, loss)
