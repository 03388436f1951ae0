"""The wrapper that makes an optimizer data-parallel."""

import collections
import contextlib
import dataclasses
import functools
import warnings
from typing import Any, Callable, Dict, Iterable, Iterator, Optional, Tuple

import torch

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import ProcessSet, global_process_set, has_peers
from hvd_tf._core.training import adasum
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._torch import compat
from hvd_tf._torch.compression import Compression
from hvd_tf._torch.ops import allreduce
from hvd_tf._torch.ops.reduction import Reduction
from hvd_tf._torch.training import sharding
from hvd_tf._torch.training.exchange import GradientExchange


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
) -> Any:
    """Returns an optimizer whose ``step`` uses the gradients of all ranks.

    It belongs to a subclass of the argument's class, and shares the argument's state. It adds
    ``synchronize``, ``skip_synchronize`` and ``set_backward_passes_per_step``.

    Args:
        optimizer: Any ``torch.optim.Optimizer``.
        named_parameters: ``model.named_parameters()``, for errors and timelines to name.
        compression: ``Compression.fp16`` sends floats in half precision.
        backward_passes_per_step: How many passes add up locally before anything is sent.
            Their sum is not divided.
        op: How the ranks' gradients combine. ``Adasum`` combines their changes of the weights.
        gradient_predivide_factor: The part of an average's division that precedes the sum.
        num_groups: The deprecated form of ``groups``.
        groups: A number of groups, or lists of parameters. A group is reduced as one request.
        sparse_as_dense: Whether sparse gradients travel as dense ones.
        process_set: The ranks that train together. On the others, ``step`` is local.
        sharded: Whether each rank updates only a share of the weights. See docs/sharding.md.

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
    mixin: type = _Distributed
    if has_peers(options.process_set):
        mixin = (
            _Adasum if options.op == reductions.Adasum else _Sharded if options.sharded else mixin
        )
    if isinstance(options.groups, list):  # another optimizer has other parameters
        options = dataclasses.replace(options, groups=None)
    # Lightning looks for "horovod" in the class, so as not to wrap it twice.
    members = {"__module__": "horovod.torch", "_hvd_base": base, "_hvd_options": options}
    return type(base.__name__, (mixin, base), members)


class _Distributed:
    param_groups: Any
    state: Any
    _hvd_base: Any
    _hvd_options: ReductionOptions
    _hvd_original: Any = None
    _hvd_exchange: Optional[GradientExchange] = None  # None where no gradients are exchanged
    _hvd_skips = False
    _hvd_synchronized_by: Optional[str] = None  # since the last step: "script" or "scaler"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._hvd_start(self._hvd_options, {})

    def _hvd_start(self, options: ReductionOptions, names: Dict[int, str]) -> None:
        self._hvd_options, self._hvd_exchange = options, None
        self.process_set, self.backward_passes_per_step = options.process_set, options.passes
        if has_peers(options.process_set):
            compat.make_grad_scaler_synchronize()
            if options.op != reductions.Adasum:
                self._hvd_exchange = GradientExchange(options, names, self.param_groups)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes how many passes add up before anything is sent. It must be 1 or more."""
        self._hvd_options = dataclasses.replace(self._hvd_options, backward_passes_per_step=passes)
        self.backward_passes_per_step = self._hvd_options.passes
        if self._hvd_exchange:
            self._hvd_exchange.options = self._hvd_options

    def synchronize(self) -> None:
        """Waits until every ``grad`` is the reduced one, as for clipping. Every rank calls it.

        Raises:
            HorovodInternalError: The ranks' models differ, or a rank has left.

        Example:
            >>> optimizer.synchronize()
            >>> torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            >>> with optimizer.skip_synchronize():
            ...     optimizer.step()
        """
        if self._hvd_exchange:
            self._hvd_exchange.finish(self.param_groups)
        self._hvd_synchronized_by = "script"

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside, ``step`` takes the gradients as they are. See ``synchronize``."""
        earlier, self._hvd_skips = self._hvd_skips, True
        try:
            yield
        finally:
            self._hvd_skips = earlier

    def _hvd_who_synchronized(self) -> Optional[str]:
        has_new = self._hvd_exchange and self._hvd_exchange.has_new_gradients
        return None if has_new else self._hvd_synchronized_by

    def _hvd_before_scaler(self) -> None:
        """GradScaler is about to look for overflows, and every rank must find the same."""
        if not self._hvd_skips:
            if not self._hvd_who_synchronized():
                self.synchronize()
            self._hvd_synchronized_by = "scaler"

    def _hvd_end_step(self) -> None:
        if self._hvd_exchange and self._hvd_who_synchronized():
            self._hvd_exchange.mark_stepped()
        self._hvd_synchronized_by = None

    def step(self, closure: Optional[Callable[[], Any]] = None, **kwargs: Any) -> Any:
        """Synchronizes, also after each call of ``closure``, and takes the base class's step."""
        if not self._hvd_skips and closure:
            if self._hvd_exchange:  # some optimizers read the gradients before they call it
                self._hvd_exchange.finish(self.param_groups, True, self._hvd_needs_whole())
            closure = functools.partial(self._hvd_evaluate, closure)
        elif not self._hvd_skips and self._hvd_who_synchronized() != "scaler":
            if self._hvd_who_synchronized():
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() after "
                    "optimizer.synchronize(), so the gradients are reduced twice.",
                    stacklevel=2,
                )
            self._hvd_reduce()
        if self._hvd_original:  # a scheduler that was made before wrapping looks there
            self._hvd_original._opt_called = True
        try:
            return self._hvd_update(*([closure] if closure else []), **kwargs)
        finally:
            self._hvd_end_step()

    step.hooked = True  # type: ignore[attr-defined]  # the base's step runs PyTorch's hooks

    def _hvd_needs_whole(self) -> bool:
        """Whether anything in ``step`` reads more of a gradient than this rank's share."""
        return True

    def _hvd_reduce(self) -> None:
        self.synchronize()

    def _hvd_update(self, *args: Any, **kwargs: Any) -> Any:
        return super().step(*args, **kwargs)  # type: ignore[misc]

    def _hvd_evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._hvd_reduce()
        if self._hvd_exchange and isinstance(self, torch.optim.LBFGS):  # it branches on the loss
            how = Reduction.of(self._hvd_options, self._hvd_exchange.identity.key("loss"))
            return allreduce.run([torch.as_tensor(loss).detach()], how)[0]
        return loss

    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        """Drops the gradients, also those of a backward pass that no step has followed."""
        if self._hvd_exchange:
            self._hvd_exchange.drop()
        self._hvd_synchronized_by = None
        return super().zero_grad(*args, **kwargs)  # type: ignore[misc]

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._hvd_synchronized_by = None
        result = super().load_state_dict(*args, **kwargs)  # type: ignore[misc]
        if self._hvd_original:  # loading replaces both objects, and a scheduler may use these
            vars(self._hvd_original).update(state=self.state, param_groups=self.param_groups)
        return result

    def __reduce__(self) -> Any:
        """A copy or a pickle is the plain optimizer."""
        return object.__new__, (self._hvd_base,), self.__getstate__()  # type: ignore[attr-defined]


class _Sharded(_Distributed):
    """Each rank updates its share of the weights."""

    _hvd_exchange: GradientExchange

    def _hvd_start(self, options: ReductionOptions, names: Dict[int, str]) -> None:
        super()._hvd_start(options, names)
        self._hvd_sharded = sharding.ShardedUpdate(self._hvd_exchange)

    def _hvd_needs_whole(self) -> bool:
        is_builtin = self._hvd_options.compression in (Compression.none, Compression.fp16)
        return not is_builtin or compat.has_step_hooks(self)

    def _hvd_reduce(self) -> None:
        needs_whole = self._hvd_needs_whole()
        self._hvd_exchange.finish(self.param_groups, needs_whole=needs_whole)
        self._hvd_synchronized_by = "script" if needs_whole else None

    def _hvd_update(self, *args: Any, **kwargs: Any) -> Any:
        hooked: Any = torch.optim.Optimizer.profile_hook_step(_Sharded._hvd_update_share)
        return hooked(self, *args, **kwargs)

    def _hvd_update_share(self, closure: Optional[Callable[[], Any]] = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._hvd_exchange.has_new_gradients:
            raise RuntimeError(
                "With sharded=True, skip_synchronize() needs a synchronize() after the last "
                "backward pass, since the ranks cannot take steps of their own."
            )
        with torch.no_grad():
            self._hvd_sharded.run(self)
        return loss


class _Adasum(_Distributed):
    """Each rank takes its own step, and the ranks combine the changes of their weights."""

    def skip_synchronize(self) -> Any:
        raise AssertionError("skip_synchronize() makes no sense with op=Adasum.")

    def _hvd_weights(self) -> Any:
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    def _hvd_before_scaler(self) -> None:
        """The gradients stay local, so an overflow on one rank is planted on the others."""
        if self._hvd_synchronized_by == "scaler":
            return
        weights = self._hvd_weights()
        grads = [
            p.grad._values() if p.grad.is_sparse else p.grad for p in weights if p.grad is not None
        ]
        overflows = torch.tensor(int(not all(x.isfinite().all() for x in grads)), device="cpu")
        if allreduce.run([overflows], Reduction(None, reductions.Max, self.process_set))[0]:
            weights[0].grad = torch.full_like(weights[0], torch.inf)
        self._hvd_synchronized_by = "scaler"

    def step(self, closure: Optional[Callable[[], Any]] = None, **kwargs: Any) -> Any:
        self._hvd_synchronized_by = None
        loss, _ = adasum.step(
            [p.detach() for p in self._hvd_weights()],
            functools.partial(super().step, closure, **kwargs),
            lambda changes: allreduce.run(changes, Reduction.of(self._hvd_options, None)),
            copy=torch.clone,
            assign=torch.Tensor.copy_,
        )
        return loss

    step.hooked = True  # type: ignore[attr-defined]
