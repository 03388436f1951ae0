"""The wrapper that makes an optimizer data-parallel."""

import collections
import contextlib
import functools
import warnings
from typing import Any, Callable, Dict, Iterator, Optional

import torch

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import global_process_set, has_peers
from hvd_tf._core.training import grouping
from hvd_tf._torch.compression import Compression
from hvd_tf._torch.ops.reduction import Reduction
from hvd_tf._torch.training.exchange import GradientExchange


def DistributedOptimizer(
    optimizer: Any,
    named_parameters: Any = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = reductions.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: Any = global_process_set,
) -> Any:
    """An optimizer of a subclass, with the same state, that reduces gradients during backward."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, not {optimizer!r}.")
    op = reductions.choose(op)
    how = Reduction(None, op, *reductions.predivided(op, gradient_predivide_factor), process_set)
    groups = _checked_groups(grouping.choose(groups, num_groups))
    names = _names(named_parameters, optimizer)
    is_adasum = op == reductions.Adasum and has_peers(process_set)
    base: Any = getattr(optimizer, "_hvd_base", type(optimizer))
    result = object.__new__(_subclass(_Adasum if is_adasum else _Distributed, base))
    vars(result).update(vars(optimizer), _hvd_original=optimizer, _hvd_how=how)
    vars(result).pop("step", None)  # a scheduler's wrapper, which would step the original
    result._hvd_is_active = has_peers(process_set) and not is_adasum
    result._hvd_exchange = GradientExchange(how, names, compression, 1, groups, sparse_as_dense)
    result.process_set = process_set
    result.set_backward_passes_per_step(backward_passes_per_step)
    if result._hvd_is_active:
        result._hvd_exchange.watch(result.param_groups)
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


@functools.lru_cache(maxsize=None)
def _subclass(mixin: Any, base: Any) -> Any:
    # Lightning looks for "horovod" in the class, so as not to wrap it twice.
    return type(base.__name__, (mixin, base), {"__module__": "horovod.torch", "_hvd_base": base})


class _Distributed:
    param_groups: Any
    state: Any
    _hvd_base: Any
    _hvd_original: Any
    _hvd_exchange: GradientExchange
    _hvd_how: Reduction
    _hvd_is_active: bool
    _hvd_skips = False
    _hvd_synchronized_by: Optional[str] = None  # since the last step

    def set_backward_passes_per_step(self, passes: int) -> None:
        passes = grouping.passes(passes)
        self._hvd_exchange.reset()
        self.backward_passes_per_step = self._hvd_exchange.passes = passes

    def synchronize(self) -> None:
        """Waits until every ``grad`` is the reduced one, as for clipping."""
        if self._hvd_is_active:
            self._hvd_exchange.finish(self.param_groups, isinstance(self, torch.optim.SparseAdam))
        self._hvd_synchronized_by = "script"

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside, ``step`` takes the gradients as they are."""
        earlier, self._hvd_skips = self._hvd_skips, True
        try:
            yield
        finally:
            self._hvd_skips = earlier

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler.step asks this before it looks at the gradients, which must be final then."""
        if self._hvd_exchange.has_new_gradients and not self._hvd_skips:
            self.synchronize()
            self._hvd_synchronized_by = "scaler"
        return getattr(self._hvd_original, "_step_supports_amp_scaling", False)

    def step(self, closure: Optional[Callable[[], Any]] = None, **kwargs: Any) -> Any:
        has_new = self._hvd_exchange.has_new_gradients
        done_by = None if has_new else self._hvd_synchronized_by
        if not self._hvd_skips:
            if closure is None and done_by == "script":
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() after "
                    "optimizer.synchronize(), so the gradients are reduced twice.",
                    stacklevel=2,
                )
            if has_new or (closure is None and done_by != "scaler"):
                self.synchronize()
            closure = closure and functools.partial(self._hvd_evaluate, closure)
        self._hvd_original._opt_called = True  # for a scheduler that was made before wrapping
        try:
            return super().step(*([closure] if closure else []), **kwargs)  # type: ignore[misc]
        finally:
            self._hvd_synchronized_by = None

    step.hooked = True  # type: ignore[attr-defined]  # the base's step runs PyTorch's hooks

    def _hvd_evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self.synchronize()
        if self._hvd_is_active and isinstance(self, torch.optim.LBFGS):  # it branches on the loss
            return self._hvd_how.run([torch.as_tensor(loss).detach()])[0]
        return loss

    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        if self._hvd_exchange.is_busy:
            raise AssertionError(
                "zero_grad() was called after backward() but before step() or synchronize(), "
                "while the gradients are being reduced."
            )
        self._hvd_synchronized_by = None
        return super().zero_grad(*args, **kwargs)  # type: ignore[misc]

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._hvd_exchange.reset()
        self._hvd_synchronized_by = None
        result = super().load_state_dict(*args, **kwargs)  # type: ignore[misc]
        vars(self._hvd_original).update(state=self.state, param_groups=self.param_groups)
        return result

    def __reduce__(self) -> Any:
        """A copy or a pickle is the plain optimizer."""
        return object.__new__, (self._hvd_base,), self.__getstate__()  # type: ignore[attr-defined]


class _Adasum(_Distributed):
    """Each rank takes its own step, and the ranks combine the changes of their weights."""

    def skip_synchronize(self) -> Any:
        raise AssertionError("skip_synchronize() makes no sense with op=Adasum.")

    def step(self, closure: Optional[Callable[[], Any]] = None, **kwargs: Any) -> Any:
        weights = [p.detach() for g in self.param_groups for p in g["params"] if p.requires_grad]
        before = [weight.clone() for weight in weights]
        self._hvd_synchronized_by = None
        loss = super().step(closure, **kwargs)
        changes = [weight - start for weight, start in zip(weights, before)]
        for weight, start, change in zip(weights, before, self._hvd_how.run(changes)):
            weight.copy_(start + change)
        return loss

    step.hooked = True  # type: ignore[attr-defined]
