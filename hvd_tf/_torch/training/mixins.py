"""What a distributed optimizer adds to the class that it wraps."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

import torch

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import has_peers
from hvd_tf._core.training import adasum
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._torch import compat
from hvd_tf._torch.ops import allreduce
from hvd_tf._torch.ops.reduction import Reduction
from hvd_tf._torch.training import parameters, scaler
from hvd_tf._torch.training.exchange import GradientExchange
from hvd_tf._torch.training.replica import Replica
from hvd_tf._torch.training.rounds import Rounds

# These add up a sparse gradient's repeated rows before anything that is not linear.
_ADD_UP_ROWS = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)


class DistributedMixin:
    param_groups: Any
    state: Any
    _hvd_base: Any
    _hvd_options: ReductionOptions
    _hvd_original: Any = None
    _hvd_replica: Optional[Replica] = None  # None where this rank trains alone
    _hvd_exchange: Optional[GradientExchange] = None  # None where no gradients are exchanged
    _hvd_skips = False
    _hvd_synchronized_by: Optional[str] = None  # since the last step: "script" or "scaler"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._hvd_start(self._hvd_options, {})

    def _hvd_start(self, options: ReductionOptions, names: Dict[int, str]) -> None:
        self._hvd_options, self._hvd_replica, self._hvd_exchange = options, None, None
        self.process_set, self.backward_passes_per_step = options.process_set, options.passes
        if has_peers(options.process_set):
            scaler.wrap_methods()
            self._hvd_replica = replica = Replica(self, options, names)
            if options.op != reductions.Adasum and options.sync_every == 1:
                self._hvd_exchange = GradientExchange(options, names, self.param_groups, replica)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes how many passes add up before anything is sent. It must be 1 or more."""
        self._hvd_options = dataclasses.replace(self._hvd_options, backward_passes_per_step=passes)
        self.backward_passes_per_step = self._hvd_options.passes
        if self._hvd_exchange:
            self._hvd_exchange.options = self._hvd_options

    @compat.eager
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
            is_repeated = bool(self._hvd_who_synchronized())
            self._hvd_exchange.finish(self.param_groups, is_repeated=is_repeated)
        self._hvd_synchronized_by = "script"

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside, ``step`` takes the gradients as they are. See ``synchronize``."""
        earlier, self._hvd_skips = self._hvd_skips, True
        try:
            yield
        finally:
            self._hvd_skips = earlier

    @compat.eager
    def _hvd_who_synchronized(self) -> Optional[str]:
        has_new = self._hvd_exchange and self._hvd_exchange.has_new_gradients
        return None if has_new else self._hvd_synchronized_by

    @compat.eager
    def _hvd_before_scaler(self) -> None:
        """GradScaler is about to look for overflows, and every rank must find the same."""
        if not self._hvd_skips:
            if not self._hvd_who_synchronized():
                self.synchronize()
            self._hvd_synchronized_by = "scaler"

    @compat.eager
    def _hvd_after_scaler(self) -> None:
        """GradScaler has taken the step, or skipped it."""

    @compat.eager
    def _hvd_end_step(self) -> None:
        if self._hvd_exchange and self._hvd_who_synchronized():
            self._hvd_exchange.mark_stepped()
        self._hvd_synchronized_by = None

    @compat.untraced  # the base class's step may be compiled
    def step(self, closure: Optional[Callable[[], Any]] = None, **kwargs: Any) -> Any:
        """Synchronizes, also after each call of ``closure``, and takes the base class's step."""
        if not self._hvd_skips and closure:
            if self._hvd_exchange:  # some optimizers read the gradients before they call it
                self._hvd_exchange.finish(self.param_groups, True, self._hvd_needs_whole())
            closure = functools.partial(self._hvd_evaluate, closure)
        elif not self._hvd_skips and self._hvd_who_synchronized() != "scaler":
            if self._hvd_who_synchronized() and self._hvd_options.sync_every == 1:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() after "
                    "optimizer.synchronize(), so the gradients are reduced twice.",
                    stacklevel=2,
                )
                if self._hvd_exchange:
                    self._hvd_exchange.keep_edited_sums()
            self._hvd_reduce()
        if self._hvd_original:  # a scheduler that was made before wrapping looks there
            self._hvd_original._opt_called = True
        try:
            loss = self._hvd_update(*([closure] if closure else []), **kwargs)
        finally:
            self._hvd_end_step()
        if self._hvd_exchange:  # Adasum's update is not complete yet
            self._hvd_after_update()
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # the base's step runs PyTorch's hooks

    @compat.eager
    def _hvd_after_update(self) -> None:
        if self._hvd_replica:
            self._hvd_replica.check.after_update(self, self._hvd_replica.identity)

    def _hvd_needs_whole(self) -> bool:
        """Whether anything in ``step`` reads more of a gradient than this rank's share."""
        return True

    @compat.eager
    def _hvd_reduce(self) -> None:
        if self._hvd_exchange:
            may_coalesce = self._hvd_base in _ADD_UP_ROWS and not compat.has_step_hooks(self)
            is_repeated = bool(self._hvd_who_synchronized())
            self._hvd_exchange.finish(self.param_groups, False, True, may_coalesce, is_repeated)
        self._hvd_synchronized_by = "script"

    @compat.untraced
    def _hvd_update(self, *args: Any, **kwargs: Any) -> Any:
        return super().step(*args, **kwargs)  # type: ignore[misc]

    @compat.eager
    def _hvd_evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._hvd_reduce()
        if self._hvd_exchange and isinstance(self, torch.optim.LBFGS):  # it branches on the loss
            how = Reduction.of(self._hvd_options, self._hvd_exchange.identity.key("loss"))
            return allreduce.run([torch.as_tensor(loss).detach()], how)[0]
        return loss

    @compat.eager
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


class AdasumMixin(DistributedMixin):
    """Each rank takes its own step, and the ranks combine the changes of their weights."""

    _hvd_replica: Replica

    def skip_synchronize(self) -> Any:
        raise AssertionError("skip_synchronize() makes no sense with op=Adasum.")

    def _hvd_vote(self, flags: List[bool]) -> Tuple[List[Any], List[int]]:
        """Takes a flag for each parameter. Gives those flagged on any rank, and the absentees."""
        self._hvd_replica.follow_job()
        outcome = self._hvd_replica.vote(flags)
        return list(itertools.compress(parameters.of(self), outcome.results[0])), outcome.absent

    @compat.eager
    def _hvd_before_scaler(self) -> None:
        """The gradients stay local, so an overflow on one rank is planted on the others."""
        if self._hvd_synchronized_by == "scaler":
            return
        overflowed, absent = self._hvd_vote([_overflows(p.grad) for p in parameters.of(self)])
        self._hvd_replica.note_update(absent, [])  # the scale changes even if the step is skipped
        for parameter in overflowed:
            parameter.grad = torch.full_like(parameter, torch.inf)
        self._hvd_synchronized_by = "scaler"

    @compat.eager
    def step(self, closure: Optional[Callable[[], Any]] = None, **kwargs: Any) -> Any:
        self._hvd_synchronized_by = None
        # A frozen parameter is stepped too, for as long as it has a gradient.
        may_move = [p.requires_grad or p.grad is not None for p in parameters.of(self)]
        weights, absent = self._hvd_vote(may_move)
        self._hvd_replica.note_update(absent, weights)
        loss, _ = adasum.step(
            [p.detach() for p in weights],
            functools.partial(super().step, closure, **kwargs),
            lambda changes: allreduce.run(changes, Reduction.of(self._hvd_options, None)),
            copy=torch.clone,
            assign=torch.Tensor.copy_,
        )
        self._hvd_after_update()
        return loss

    step.hooked = True  # type: ignore[attr-defined]


class LocalStepsMixin(DistributedMixin):
    """Each rank takes ``sync_every`` steps alone, and the ranks then combine their weights."""

    _hvd_replica: Replica
    _hvd_has_stepped = False  # since GradScaler last looked for overflows

    def _hvd_start(self, options: ReductionOptions, names: Dict[int, str]) -> None:
        super()._hvd_start(options, names)
        self._hvd_replica.rounds = Rounds(options, self._hvd_replica)

    @compat.eager
    def _hvd_before_scaler(self) -> None:
        self._hvd_has_stepped = False

    @compat.eager
    def _hvd_after_scaler(self) -> None:
        if not self._hvd_has_stepped:
            self._hvd_replica.rounds.before_update(parameters.of(self))
            self._hvd_replica.rounds.after_update(parameters.of(self))

    @compat.eager
    def step(self, closure: Optional[Callable[[], Any]] = None, **kwargs: Any) -> Any:
        self._hvd_replica.rounds.before_update(parameters.of(self))
        loss = super().step(closure, **kwargs)
        self._hvd_has_stepped = True
        self._hvd_replica.rounds.after_update(parameters.of(self))
        return loss

    step.hooked = True  # type: ignore[attr-defined]


def _overflows(grad: Any) -> bool:
    return grad is not None and not (grad._values() if grad.is_sparse else grad).isfinite().all()
