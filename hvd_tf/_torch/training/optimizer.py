"""The wrapper that makes an optimizer data-parallel."""

import collections
import dataclasses
from typing import Any, Dict, Iterable, Optional, Tuple

import torch

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import ProcessSet, global_process_set, has_peers
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._torch.compression import Compression
from hvd_tf._torch.training import sharding
from hvd_tf._torch.training.mixins import AdasumMixin, DistributedMixin, LocalStepsMixin
from hvd_tf._torch.training.sharded_mixin import ShardedMixin


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Optional[Iterable[Tuple[str, torch.Tensor]]] = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = reductions.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    sharded: bool = False,
    check_replicas: bool = True,
    sync_every: int = 1,
) -> Any:
    """Returns an optimizer whose ``step`` uses the gradients of all ranks.

    It belongs to a subclass of the argument's class, and shares the argument's state. It adds
    ``synchronize``, ``skip_synchronize`` and ``set_backward_passes_per_step``.

    Args:
        optimizer: Any ``torch.optim.Optimizer``.
        named_parameters: ``model.named_parameters()``, for errors and timelines to name.
        compression: ``Compression.fp16`` sends floats in half precision, and ``low_rank(rank)``
            sends far fewer bytes.
        backward_passes_per_step: How many passes add up locally before anything is sent.
            Their sum is not divided.
        op: How the ranks' gradients combine. ``Adasum`` combines their changes of the weights.
        gradient_predivide_factor: The part of an average's division that precedes the sum.
        num_groups: The deprecated form of ``groups``.
        groups: A number of groups, or lists of parameters. A group is reduced as one request.
        sparse_as_dense: Whether sparse gradients travel as dense ones.
        process_set: The ranks that train together. On the others, ``step`` is local.
        sharded: Whether each rank updates only a share of the weights. See docs/sharding.md.
        check_replicas: Whether to compare the ranks' trainable parameters, after the 8th update
            and every 2000th from there. Those that differ get the first rank's values and state.
        sync_every: Each rank takes so many updates alone, and then the ranks average their weights.
            End a training loop of your own with ``hvd.join()``. See docs/slow-links.md.

    Raises:
        TypeError: ``optimizer`` is not one.
        ValueError: An option is invalid, ``named_parameters`` lacks or repeats a parameter, or the
            optimizer's update cannot be sharded.

    Example:
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * hvd.size())
        >>> optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        >>> loss.backward()
        >>> optimizer.step()
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, not {optimizer!r}.")
    groups = _checked_groups(groups)
    options = ReductionOptions.from_arguments(locals())
    names = _names(named_parameters, optimizer)
    base = getattr(optimizer, "_hvd_base", type(optimizer))
    if options.low_rank and sync_every == 1 and issubclass(base, torch.optim.LBFGS):
        raise ValueError(
            f"Compression.{options.low_rank} cannot go with LBFGS, which learns from the "
            "differences between exact gradients. Drop the compression."
        )
    if sharded:
        sharding.require_elementwise(base, optimizer.defaults)
    result = object.__new__(_subclass(base, options))
    vars(result).update(vars(optimizer), _hvd_original=optimizer)
    vars(result).pop("step", None)  # a scheduler's wrapper, which would step the original
    result._hvd_start(options, names)
    return result


def _names(named_parameters: Any, optimizer: Any) -> Dict[int, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    for pair in pairs:
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ValueError(
                f"named_parameters must be (name, parameter) pairs, not {pair!r:.200}."
            )
    repeated = [name for name, n in collections.Counter(name for name, _ in pairs).items() if n > 1]
    if repeated:
        raise ValueError(f"named_parameters has {repeated[0]!r} more than once.")
    names = {id(parameter): name for name, parameter in pairs}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if id(parameter) not in names:
                raise ValueError(
                    f"named_parameters lacks a parameter of shape {list(parameter.shape)}."
                )
    return names


def _checked_groups(groups: Any) -> Any:
    if not isinstance(groups, (list, tuple)):
        return groups
    groups = [list(group) for group in groups]
    members = [member for group in groups for member in group]
    for member in members:
        if not isinstance(member, torch.Tensor):
            raise ValueError(f"groups must hold parameters, not {member!r}.")
    if len(set(map(id, members))) < len(members):
        raise ValueError("groups lists a parameter twice.")
    return groups


def _subclass(base: Any, options: ReductionOptions) -> Any:
    """The class holds the options, for tools that build another optimizer of the same type."""
    mixin: type = DistributedMixin
    if has_peers(options.process_set):
        if options.op == reductions.Adasum:
            mixin = AdasumMixin
        elif options.sharded:
            mixin = ShardedMixin
        elif options.sync_every > 1:
            mixin = LocalStepsMixin
    if isinstance(options.groups, list):  # another optimizer has other parameters
        options = dataclasses.replace(options, groups=None)
    # Lightning looks for "horovod" in the class, so as not to wrap it twice.
    members = {"__module__": "horovod.torch", "_hvd_base": base, "_hvd_options": options}
    return type(base.__name__, (mixin, base), members)
