"""Send and receive, and their gradients against one process."""

import copy

import pytest
import torch
from harness.ranks import on

import hvd_tf.torch as hvd


def stages(*widths):
    torch.manual_seed(0)
    layers = (torch.nn.Linear(a, b) for a, b in zip(widths, widths[1:]))
    return [torch.nn.Sequential(layer, torch.nn.Tanh()).double() for layer in layers]


def assert_same_gradients(mine, alone):
    for a, b in zip(mine.parameters(), alone.parameters()):
        torch.testing.assert_close(a.grad, b.grad)


@on(1, "2+1")
def test_tensors_go_round_a_ring():
    def tensors(rank):
        grid = torch.arange(12).reshape(3, 4) + rank
        conjugate = (grid * 1j).conj()
        return (
            grid.t(),
            grid.bfloat16(),
            grid > 5,
            conjugate,
            grid[0, 0],
            grid[:0],
            grid.repeat(10**5, 1),
        )

    left, right = (hvd.rank() - 1) % hvd.size(), (hvd.rank() + 1) % hvd.size()
    sends = [hvd.send_async(tensor, right) for tensor in tensors(hvd.rank())]
    receives = [hvd.recv_async(x.shape, x.dtype, left) for x in tensors(left)]
    for handle, expected in zip(receives, tensors(left)):
        assert torch.equal(hvd.synchronize(handle), expected)
    assert [hvd.synchronize(handle) for handle in sends] == [0] * len(sends)


@on(2, "2+1")
def test_a_pipeline_trains_to_the_weights_of_one_process():
    rank, last = hvd.rank(), hvd.size() - 1
    alone = torch.nn.Sequential(*stages(*[4] * (last + 2)))
    mine = copy.deepcopy(alone[rank])
    optimizers = [torch.optim.Adam(model.parameters(), 0.05) for model in (alone, mine)]
    for step in torch.randn(5, 3, 8, 4, dtype=torch.float64):
        losses = []
        for batch in step:  # micro-batches, all under one name
            alone(batch).square().mean().backward()
            if rank > 0:
                batch = hvd.recv([8, 4], torch.float64, rank - 1, requires_grad=True)
            output = mine(batch)
            losses.append(hvd.send(output, rank + 1) if rank < last else output.square().mean())
        sum(losses).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(mine.state_dict(), alone[rank].state_dict())


@on(2)
def test_each_gradient_finds_its_own_message():
    """The sender asks for them in one order, and the receiver sends them in the other."""
    if hvd.rank() == 0:
        inputs = [torch.zeros(2, requires_grad=True) for _ in range(3)]
        for token in [hvd.send(x, 1) for x in inputs]:
            token.backward()
        assert [x.grad.tolist() for x in inputs] == [[1, 1], [2, 2], [3, 3]]
    else:
        received = [hvd.recv([2], torch.float32, 0, requires_grad=True) for _ in range(3)]
        sum(x.sum() * weight for weight, x in enumerate(received, 1)).backward()


@on(2)
@pytest.mark.parametrize("receives_first", [False, True])
def test_the_gradients_of_an_exchange(receives_first):
    alone, inputs = stages(3, 3, 3), torch.randn(2, 3, dtype=torch.float64)
    mine, other = copy.deepcopy(alone[hvd.rank()]), 1 - hvd.rank()
    first, second = (model(inputs) for model in alone)
    ((first * second**2).sum() + (second * first**2).sum()).backward()

    own = mine(inputs)
    if receives_first:
        receive = hvd.recv_async(own.shape, own.dtype, other, requires_grad=True)
        token, theirs = hvd.send(own, other), hvd.synchronize(receive)
    else:
        sending = hvd.send_async(own, other)
        theirs = hvd.recv(own.shape, own.dtype, other, requires_grad=True)
        token = hvd.synchronize(sending)
    ((own * theirs**2).sum() + token).backward()
    assert_same_gradients(mine, alone[hvd.rank()])


@on(2)
def test_errors():
    both = r"rank 0 sends float32 of shape \[2\] but rank 1 expects float16 of shape \[2\]"
    with pytest.raises(hvd.HorovodInternalError, match=both):
        hvd.recv([2], torch.float16, 0) if hvd.rank() else hvd.send(torch.ones(2), 1)
    for call, words in [
        (lambda: hvd.send([1.0], 0), "Expected a tensor"),
        (lambda: hvd.send(torch.ones(1), 2), "to rank 2: the ranks are 0 to 1"),
        (lambda: hvd.send(torch.ones(1), 2**32), "dest_rank is 4294967296"),
        (lambda: hvd.recv([1], torch.float32, -1), "source_rank is -1"),
        (lambda: hvd.recv([-1], torch.float32, 0), "every size"),
        (lambda: hvd.recv([1], torch.int32, 0, requires_grad=True), "no gradient"),
        (lambda: hvd.allreduce(torch.ones(1), op=hvd.BitwiseOr), "integers and bool"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert hvd.allreduce(torch.tensor([3, 6][hvd.rank()]), op=hvd.BitwiseXor) == 5
