"""The overloads of a group's methods that take no options, as in ``group.broadcast(tensor, 0)``.

PyTorch has them in C++, where a subclass in Python hides them. Each function here has an overload's
parameters, and returns the arguments of the full form.
"""

import functools
from typing import Any, Callable, Tuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from hvd_tf._torch import compat

Arguments = Tuple[Any, ...]
_SUM = dist.ReduceOp.SUM


def _options(kind: type, timeout: Any, root: Any = None, op: Any = None) -> Any:
    options = kind()
    for field, value in ("timeout", timeout), ("rootRank", root), ("reduceOp", op):
        if value is not None:
            setattr(options, field, value)
    return options


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _allreduce(
    tensors: Any = None, op: Any = _SUM, timeout: Any = None, tensor: Any = None
) -> Arguments:
    given = tensors if tensor is None else tensor
    return [given] if _is_tensor(given) else given, _options(c10d.AllreduceOptions, timeout, op=op)


def _broadcast(tensor: Any, root: int = 0, timeout: Any = None) -> Arguments:
    return [tensor] if _is_tensor(tensor) else tensor, _options(
        c10d.BroadcastOptions, timeout, root
    )


def _reduce(tensor: Any, root: int = 0, op: Any = _SUM, timeout: Any = None) -> Arguments:
    options = _options(c10d.ReduceOptions, timeout, root, op)
    return [tensor] if _is_tensor(tensor) else tensor, options


def _allgather(output_tensors: Any, input_tensor: Any, timeout: Any = None) -> Arguments:
    options = _options(c10d.AllgatherOptions, timeout)
    if _is_tensor(input_tensor):
        return [output_tensors], [input_tensor], options
    return output_tensors, input_tensor, options


def _gather(
    output_tensors: Any, input_tensor: Any, root: int = 0, timeout: Any = None
) -> Arguments:
    options = _options(c10d.GatherOptions, timeout, root)
    if _is_tensor(input_tensor):
        return [output_tensors] if output_tensors else [], [input_tensor], options
    return output_tensors, input_tensor, options


def _scatter(
    output_tensor: Any, input_tensors: Any, root: int = 0, timeout: Any = None
) -> Arguments:
    options = _options(c10d.ScatterOptions, timeout, root)
    if _is_tensor(output_tensor):
        return [output_tensor], [input_tensors] if input_tensors else [], options
    return output_tensor, input_tensors, options


def _reduce_scatter(output: Any, input: Any, op: Any = _SUM, timeout: Any = None) -> Arguments:
    options = _options(c10d.ReduceScatterOptions, timeout, op=op)
    return ([output], [input], options) if _is_tensor(output) else (output, input, options)


def _barrier(timeout: Any = None) -> Arguments:
    return (_options(c10d.BarrierOptions, timeout),)


_BY_METHOD = {
    "allreduce": (_allreduce, c10d.AllreduceOptions),
    "broadcast": (_broadcast, c10d.BroadcastOptions),
    "reduce": (_reduce, c10d.ReduceOptions),
    "allgather": (_allgather, c10d.AllgatherOptions),
    "gather": (_gather, c10d.GatherOptions),
    "scatter": (_scatter, c10d.ScatterOptions),
    "reduce_scatter": (_reduce_scatter, c10d.ReduceScatterOptions),
    "barrier": (_barrier, c10d.BarrierOptions),
}


def add_to(group_class: type) -> None:
    for name, (expand, options) in _BY_METHOD.items():
        setattr(group_class, name, _with_short_form(getattr(group_class, name), expand, options))


def _with_short_form(method: Any, expand: Any, options: type) -> Callable[..., Any]:
    @functools.wraps(method)
    @compat.eager
    def either(group: Any, *args: Any, **kwargs: Any) -> Any:
        if "opts" in kwargs or (args and isinstance(args[-1], options)):
            return method(group, *args, **kwargs)
        return method(group, *expand(*args, **kwargs))

    return either
