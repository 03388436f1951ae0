"""The autograd hooks on a parameter, and what they know about its gradient.

A parameter has one set of hooks, however many optimizers are built on it.
"""

import functools
import weakref
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import torch
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakTensorKeyDictionary

from hvd_tf._torch import compat

_states = WeakTensorKeyDictionary()


def _version(grad: torch.Tensor) -> Tuple[int, int]:
    """The address shows an assignment to ``grad.data``, which PyTorch does not count."""
    return compat.version_of(grad), 0 if grad.is_sparse else grad.data_ptr()


class GradientVersion:
    """Tells later whether a parameter still has the gradient that it has now."""

    def __init__(self, parameter: Any) -> None:
        self._grad, self._version = weakref.ref(parameter.grad), _version(parameter.grad)

    def is_same_tensor(self, parameter: torch.Tensor) -> bool:
        return parameter.grad is not None and parameter.grad is self._grad()

    def changes(self, parameter: Any) -> int:
        return compat.version_of(parameter.grad) - self._version[0]

    def is_current(self, parameter: Any) -> bool:
        return self.is_same_tensor(parameter) and _version(parameter.grad) == self._version


def _entries(grad: torch.Tensor) -> torch.Tensor:
    return grad._values() if grad.is_sparse else grad


class GradientWatch(GradientVersion):
    """Also sees writes through ``grad.data`` and NumPy, which PyTorch does not count."""

    def __init__(self, parameter: Any) -> None:
        super().__init__(parameter)
        compat.watch_writes(_entries(parameter.grad))
        self._aliases = self._count_aliases(parameter)

    @staticmethod
    def is_possible(parameter: Any) -> bool:
        """Not in a flat buffer, which is written for its other parts, nor where NumPy can write."""
        entries = _entries(parameter.grad)
        storage = entries.untyped_storage()
        is_its_own = storage.nbytes() == entries.nbytes and storage.resizable()
        return is_its_own and compat.watch_writes(entries)

    @staticmethod
    def _count_aliases(parameter: Any) -> int:
        return compat.references_to(_entries(parameter.grad).untyped_storage())[0]

    def is_current(self, parameter: Any) -> bool:
        """Ask once: it ends the watch."""
        is_unwritten = parameter.grad is not None and compat.is_unwritten(_entries(parameter.grad))
        return is_unwritten and super().is_current(parameter)

    def may_move(self, parameter: Any) -> bool:
        """Whether backward has just made this CPU gradient, and nothing refers to its memory."""
        grad = parameter.grad
        is_fresh = grad.is_cpu and compat.version_of(grad) == 0 and not grad.requires_grad
        return is_fresh and self._count_aliases(parameter) <= self._aliases


class ParameterState:
    """It must not keep its parameter alive, so the methods take that as an argument."""

    def __init__(self) -> None:
        self.listener: Callable[[], Any] = lambda: None  # a weak reference
        self.accumulations = 0
        self.ordinals: Dict[Any, int] = {}  # see identity.py
        # CPU gradients, held until their successors come. If zero_grad freed them all at once,
        # malloc would return their pages, and faulting those in costs more than the reduction.
        self.held: Any = None
        self._reduced: Optional[GradientVersion] = None
        self._reduced_over: Sequence[int] = ()
        self._is_sum = False
        self._last_reduced: Optional[GradientVersion] = None  # kept when backward adds to it
        self._accumulations_then = 0
        self._earlier_sum: Optional[torch.Tensor] = None
        self._has_hook = self._has_sum_hook = False

    def listen(self, parameter: torch.Tensor, method: Callable[[torch.Tensor], None]) -> None:
        """Calls the method, and no earlier one, whenever backward has added to the gradient."""
        self.listener = weakref.WeakMethod(method)
        if not self._has_hook:
            self._has_hook = True
            parameter.register_post_accumulate_grad_hook(
                unserializable_hook(functools.partial(self._after_accumulating))
            )

    @property
    def was_reduced(self) -> bool:
        """Whether any optimizer has reduced the gradient since backward last added to it."""
        return self._reduced is not None

    def was_replaced(self, parameter: torch.Tensor) -> bool:
        """Whether another tensor has taken the place of the reduced gradient."""
        return self._reduced is not None and not self._reduced.is_same_tensor(parameter)

    def is_reduced_over(self, parameter: torch.Tensor, ranks: Sequence[int]) -> bool:
        return self._is_reduced(parameter) and set(ranks) <= set(self._reduced_over)

    def _is_reduced(self, parameter: torch.Tensor) -> bool:
        """Whether the gradient is the result of a reduction, and has not changed since."""
        return self._reduced is not None and self._reduced.is_current(parameter)

    def mark_reduced(self, parameter: torch.Tensor, ranks: Sequence[int], is_sum: bool) -> None:
        self._reduced, self._reduced_over, self._is_sum = GradientVersion(parameter), ranks, is_sum
        self._last_reduced, self._accumulations_then = self._reduced, self.accumulations

    def includes_reduced(self, parameter: torch.Tensor) -> bool:
        """Whether the gradient is a reduced one, or only backward has changed it since."""
        last, added = self._last_reduced, self.accumulations - self._accumulations_then
        if last is None or not last.is_same_tensor(parameter):
            return False
        return not added or last.changes(parameter) == added

    def expect_sums(self, parameter: torch.Tensor) -> None:
        """Makes it right for backward to add to a gradient that op=Sum has already reduced."""
        if not self._has_sum_hook:
            self._has_sum_hook = True
            hook = functools.partial(self._before_accumulating, weakref.ref(parameter))
            parameter.register_hook(unserializable_hook(hook))

    def divide_sum(self, parameter: Any, ranks: Sequence[int]) -> None:
        """Before a reduction over these ranks, those that hold the same sum each keep a share."""
        if self._is_sum and self._is_reduced(parameter):
            parameter.grad.div_(len(set(ranks) & set(self._reduced_over)))

    @compat.eager
    def _before_accumulating(self, reference: Any, _: torch.Tensor) -> None:
        parameter = reference()
        # torch.autograd.grad runs this hook too, so the gradient must stay as it is for now.
        is_sum = self._is_sum and self._is_reduced(parameter)
        self._earlier_sum = parameter.grad.detach().clone() if is_sum else None

    @compat.eager
    def _after_accumulating(self, parameter: Any) -> None:
        self.accumulations += 1
        self.held = self._reduced = None
        if self._earlier_sum is not None:  # as in divide_sum
            with torch.no_grad():
                parameter.grad.sub_(self._earlier_sum, alpha=1 - 1 / len(self._reduced_over))
            self._earlier_sum = None
        method = self.listener()
        if method and parameter.grad is not None:
            method(parameter)


def of(optimizer: Any) -> List[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def state_of(parameter: torch.Tensor) -> ParameterState:
    if parameter not in _states:
        _states[parameter] = ParameterState()
    return _states[parameter]
