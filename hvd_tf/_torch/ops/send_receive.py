"""Passing a tensor from one rank to another, and its gradient back."""

import ctypes
import operator
from typing import Any, NamedTuple, Optional, Sequence

import torch
from torch.autograd.function import once_differentiable

from hvd_tf._core import messages
from hvd_tf._core.binding import library
from hvd_tf._core.process_sets import ProcessSet, global_process_set
from hvd_tf._torch import compat
from hvd_tf._torch.ops import memory
from hvd_tf._torch.ops.operation import Operation, only


class Message(Operation):
    """A send of the tensor, or a receive into it."""

    name: str

    def __init__(
        self,
        kind: int,
        tensor: Any,
        peer: int,
        name: Optional[str],
        process_set: Any,
        **fields: Any,
    ) -> None:
        self.receipt, is_receive = (ctypes.c_int64 * 2)(), kind == library.RECV
        fields.update(root=peer, receipt=self.receipt)
        super().__init__(kind, [tensor], messages.name_of(name), process_set, is_receive, **fields)
        if not is_receive:
            self._outputs = [tensor]

    @property
    def peer(self) -> int:
        """The rank at the other end, once the message is done."""
        return self.receipt[0]


def start_send(tensor: Any, peer: int, name: Any, process_set: Any, **fields: Any) -> Message:
    return Message(library.SEND, tensor, peer, name, process_set, **fields)


def start_recv(tensor: Any, peer: int, name: Any, process_set: Any, **fields: Any) -> Message:
    """``peer`` may be ``library.ANY_SOURCE``."""
    return Message(library.RECV, tensor, peer, name, process_set, **fields)


class _Reply(NamedTuple):
    """How a message's gradient goes back. It holds no tensor, so the graph keeps none alive."""

    name: str
    process_set: Any
    receipt: Any

    def start(self, kind: int, tensor: torch.Tensor) -> Message:
        peer, number = self.receipt
        name = messages.gradient_name(self.name)
        return Message(kind, tensor, peer, name, self.process_set, reply_to=number)


class _Sent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, reply: _Reply) -> torch.Tensor:
        ctx.reply, ctx.like = reply, (tensor.shape, tensor.dtype, tensor.device)
        return torch.zeros((), device=tensor.device)

    @staticmethod
    @once_differentiable
    @compat.eager
    def backward(ctx: Any, _: Any) -> Any:
        return ctx.reply.start(library.RECV, _empty(*ctx.like)).result()[0], None


class _Received(torch.autograd.Function):
    """``leaf`` only makes the output require a gradient."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, tensors: Any, reply: _Reply) -> torch.Tensor:
        ctx.reply = reply
        return tensors[0]

    @staticmethod
    @once_differentiable
    @compat.eager
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # Waiting here would deadlock two ranks that have exchanged tensors.
        compat.call_after_backward(ctx.reply.start(library.SEND, grad).result)
        return None, None, None


def _empty(shape: Sequence[int], dtype: torch.dtype, device: Any) -> torch.Tensor:
    return memory.empty(shape, torch.empty(0, dtype=dtype, device=device))


# Backward visits nodes newest first. A send's node is made when it starts and a receive's when it
# ends, so the gradients can pass in reverse whenever the forward messages could pass.


def _send(tensor: Any, peer: int, name: Any, process_set: Any, **fields: Any) -> Operation:
    message = start_send(tensor, peer, name, process_set, **fields)
    token = _Sent.apply(tensor, _Reply(message.name, process_set, message.receipt))
    return message.then(lambda _: token)


def _recv(
    shape: Sequence[int],
    dtype: torch.dtype,
    peer: int,
    name: Any,
    process_set: Any,
    device: Any,
    requires_grad: bool,
    **fields: Any,
) -> Operation:
    sizes = [operator.index(size) for size in shape]
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape must give every size, not {sizes}.")
    if requires_grad and not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"A tensor of dtype {dtype} has no gradient, so it cannot require one.")
    messages.check_source(peer)
    message = start_recv(_empty(sizes, dtype, device), peer, name, process_set, **fields)
    if not requires_grad:
        return message.then(only)
    reply = _Reply(message.name, process_set, message.receipt)
    leaf = torch.empty(0, requires_grad=True)
    return message.then(lambda tensors: _Received.apply(leaf, tensors, reply))


@compat.eager
def send(
    tensor: torch.Tensor,
    dest_rank: int,
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Sends a tensor to one rank, and waits until that rank receives it.

    Returns a scalar zero that stands for the receiver's loss. If the tensor requires a gradient,
    ``backward`` on that zero, or on a sum that holds it, fetches the gradient from the receiver.
    Scaling the zero does not scale the gradient.

    Args:
        tensor: A dense tensor, on the CPU or a CUDA GPU.
        dest_rank: The rank that receives. It is a rank of the job, also within a process set.
        name: Pairs the call with a ``recv``. Messages of one name, or of none, pair up in order.
        process_set: A set that holds both ranks. Its other members take no part.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The two ranks disagree on shape or dtype, or one has left.

    Example:
        >>> hvd.send(first_stage(images), dest_rank=1).backward()
    """
    return _send(tensor, dest_rank, name, process_set, inline_progress=True).result()


@compat.eager
def send_async(
    tensor: torch.Tensor,
    dest_rank: int,
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts a ``send``, and returns a handle. Leave the tensor alone until it is over.

    The arguments and errors are those of ``send``. ``synchronize`` raises the errors that involve
    the other rank.

    Example:
        >>> handle = hvd.send_async(edge, right)
        >>> halo = hvd.recv(edge.shape, edge.dtype, left)
        >>> hvd.synchronize(handle)
    """
    return _send(tensor, dest_rank, name, process_set).handle()


@compat.eager
def recv(
    shape: Sequence[int],
    dtype: torch.dtype,
    source_rank: int,
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
    device: Any = None,
    requires_grad: bool = False,
) -> torch.Tensor:
    """Waits for a tensor from one rank, and returns it.

    Args:
        shape: That of the tensor sent.
        dtype: That of the tensor sent.
        source_rank: The rank that sends. It is a rank of the job, also within a process set.
        name: Pairs the call with a ``send``. Messages of one name, or of none, pair up in order.
        process_set: A set that holds both ranks. Its other members take no part.
        device: Where the result goes. By default, PyTorch's default device.
        requires_grad: Makes ``backward`` send the result's gradient to the sender, which must
            then call ``backward`` too.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The two ranks disagree on shape or dtype, or one has left.

    Example:
        >>> hidden = hvd.recv([32, 128], torch.float32, source_rank=0, requires_grad=True)
        >>> criterion(second_stage(hidden), labels).backward()
    """
    return _recv(
        shape, dtype, source_rank, name, process_set, device, requires_grad, inline_progress=True
    ).result()


@compat.eager
def recv_async(
    shape: Sequence[int],
    dtype: torch.dtype,
    source_rank: int,
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
    device: Any = None,
    requires_grad: bool = False,
) -> int:
    """Starts a ``recv``, and returns a handle for ``poll`` and ``synchronize``.

    The arguments and errors are those of ``recv``. ``synchronize`` raises the errors that involve
    the other rank.

    Example:
        >>> handle = hvd.recv_async([32, 128], torch.float32, source_rank=0)
        >>> hidden = hvd.synchronize(handle)
    """
    return _recv(shape, dtype, source_rank, name, process_set, device, requires_grad).handle()
