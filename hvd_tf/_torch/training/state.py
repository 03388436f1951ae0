"""Giving every rank the root's parameters, optimizer state and objects."""

import io
import pickle
from collections.abc import Mapping
from typing import Any, Dict, List, Optional, Sequence, Tuple

import cloudpickle
import torch

from hvd_tf._core import job, objects
from hvd_tf._core.binding import library
from hvd_tf._core.elastic import skipped_broadcasts
from hvd_tf._core.process_sets import ProcessSet, global_process_set
from hvd_tf._torch import compat
from hvd_tf._torch.ops import broadcast
from hvd_tf._torch.ops.operation import Operation


def named_tensors(params: Any) -> List[Tuple[str, torch.Tensor]]:
    if isinstance(params, (torch.Tensor, str)) or not hasattr(params, "__iter__"):
        raise ValueError(f"Expected a dict or a list of tensors, not {params!r:.200}.")
    entries = sorted(params.items()) if isinstance(params, Mapping) else params
    pairs = [x if isinstance(x, tuple) else (f"tensor {i}", x) for i, x in enumerate(entries)]
    for name, tensor in pairs:
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name!r} is not a tensor but {tensor!r:.200}.")
    return pairs


def require_same(what: str, pairs: Sequence[Tuple[str, torch.Tensor]], *more: str) -> None:
    """Raises on every rank, naming the tensor, if the ranks' lists differ."""
    labels = [f"{name}: {x.dtype} {list(x.shape)}" for name, x in pairs]
    Operation(library.BARRIER, [], what, global_process_set, labels=[*labels, *more]).result()


@compat.eager
def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Overwrites every rank's tensors with the root's.

    Args:
        params: A ``state_dict``, or tensors, or pairs of a name and a tensor.
        root_rank: The rank that sends.

    Raises:
        ValueError: An entry is not a tensor, or there is no such rank.
        HorovodInternalError: The ranks' names, shapes or dtypes differ, or a rank has left.

    Example:
        >>> hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    """
    pairs = named_tensors(params)
    # Each state_dict has new tensors, over the same memory.
    places = ((x.data_ptr(), repr(name)) for name, x in pairs)
    if skipped_broadcasts.is_wanted() and skipped_broadcasts.skips(dict(places)):
        return
    require_same("broadcast_parameters", pairs)
    _overwrite([tensor for _, tensor in pairs], root_rank, "parameters", global_process_set)


def _overwrite(tensors: Sequence[Any], root_rank: int, name: str, process_set: ProcessSet) -> None:
    for on_gpu in (False, True):
        group = [tensor for tensor in tensors if tensor.is_cuda == on_gpu]
        broadcast.start(group, root_rank, name, process_set, in_place=True).result()


@compat.eager
def broadcast_optimizer_state(optimizer: Any, root_rank: int, model: Any = None) -> None:
    """Gives every rank's optimizer the root's state and options, whatever state it had.

    Args:
        optimizer: A plain or a distributed optimizer.
        root_rank: The rank that sends. Only it need have loaded a checkpoint.
        model: Not needed.

    Raises:
        ValueError: There is no such rank.
        HorovodInternalError: The ranks' optimizers differ in class or parameters.

    Example:
        >>> hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    """
    job.check_root(root_rank)
    if skipped_broadcasts.skips({id(optimizer): "an optimizer's state"}):
        return
    groups = optimizer.param_groups
    pairs = [
        (f"group {g}, parameter {i}", p)
        for g, group in enumerate(groups)
        for i, p in enumerate(group["params"])
    ]
    require_same("broadcast_optimizer_state", pairs, type(optimizer).__name__)
    parameters = [p for _, p in pairs]
    send_state(optimizer, groups, parameters, root_rank, "optimizer state", global_process_set)


def send_state(
    optimizer: Any,
    groups: Sequence[Dict[str, Any]],
    parameters: Sequence[torch.Tensor],
    root_rank: int,
    name: str,
    process_set: ProcessSet,
) -> None:
    """Gives every rank the root's options of these groups, and its state of these parameters."""
    nests: List[Any] = []
    if job.rank() == root_rank:
        nests = [*options_of(groups), *map(optimizer.state.get, parameters)]
    owners = [*(next(iter(group["params"]), None) for group in groups), *parameters]
    received = broadcast_nests(nests, owners, root_rank, name, process_set)
    if job.rank() != root_rank:
        set_options(groups, received)
        for parameter, state in zip(parameters, received[len(groups) :]):
            set_state(optimizer, parameter, state)


def options_of(groups: Sequence[Dict[str, Any]]) -> List[Dict[str, Any]]:
    return [{key: x for key, x in group.items() if key != "params"} for group in groups]


def set_options(groups: Sequence[Dict[str, Any]], options: Sequence[Dict[str, Any]]) -> None:
    for group, new in zip(groups, options):
        group.update(_into(group, new))


def set_state(optimizer: Any, parameter: torch.Tensor, state: Optional[Dict[str, Any]]) -> None:
    old = optimizer.state.pop(parameter, {})
    if state is not None:
        optimizer.state[parameter] = _into(old, state)


def _into(old: Dict[Any, Any], new: Dict[Any, Any]) -> Dict[Any, Any]:
    """Keeps the tensors that fit, since a script or a CUDA graph may refer to them."""

    def form(x: Any) -> Any:
        return isinstance(x, torch.Tensor) and (x.shape, x.dtype, x.layout, x.device)

    for key, value in new.items():
        if form(value) and form(value) == form(old.get(key)):
            new[key] = (
                old[key].detach().copy_(value) if old[key].requires_grad else old[key].copy_(value)
            )
    return new


def broadcast_nests(
    nests: List[Any], owners: Sequence[Any], root_rank: int, name: str, process_set: ProcessSet
) -> List[Any]:
    """As ``broadcast_object``, but dense tensors go through the engine.

    Each nest belongs to a parameter. What the root holds on a GPU arrives on that one's device.
    """
    tensors: List[torch.Tensor] = []

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, x: Any) -> Any:
            if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
                return None
            tensors.append(x.data)  # whose version is its own, since the root's do not change
            return list(x.shape), str(x.dtype).rpartition(".")[2], x.is_cuda

    class Unpacker(pickle.Unpickler):
        gpu: Any

        def persistent_load(self, form: Any) -> Any:
            shape, dtype, is_cuda = form
            device = self.gpu if is_cuda else "cpu"
            tensors.append(torch.empty(shape, dtype=getattr(torch, dtype), device=device))
            return tensors[-1]

    skeleton = io.BytesIO()
    if job.rank() == root_rank:
        packer = Packer(skeleton)
        for nest in nests:
            packer.dump(nest)
    packed = objects.broadcast_object(skeleton.getvalue(), root_rank, None, name, process_set)
    if job.rank() != root_rank:
        unpacker, nests = Unpacker(io.BytesIO(packed)), []
        for owner in owners:
            unpacker.gpu = owner.device if owner is not None and owner.is_cuda else "cuda"
            nests.append(unpacker.load())
    _overwrite(tensors, root_rank, name, process_set)
    return nests


@compat.eager
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: Optional[str] = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's object: itself on the root, and a copy elsewhere.

    Args:
        obj: Anything that cloudpickle takes. Only the root's counts.
        root_rank: The rank that sends.
        name: Tells apart calls that several threads make at once.
        process_set: The ranks that take part.

    Raises:
        ValueError: The root is not a member.
        pickle.PicklingError: On every rank, if the object cannot be pickled.

    Example:
        >>> config = hvd.broadcast_object(config, root_rank=0)
    """
    return objects.broadcast_object(obj, root_rank, None, name, process_set)


@compat.eager
def allgather_object(obj: Any, name: Optional[str] = None) -> List[Any]:
    """Returns a copy of each rank's object, in rank order.

    Args:
        obj: Anything that cloudpickle takes.
        name: Tells apart calls that several threads make at once.

    Raises:
        pickle.PicklingError: On every rank, if one rank's object cannot be pickled.

    Example:
        >>> hosts = hvd.allgather_object(socket.gethostname())
    """
    return objects.allgather_object(obj, None, name)
