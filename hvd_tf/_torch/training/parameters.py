"""The autograd hooks on a parameter, and what they know about its gradient.

A parameter has one set of hooks, however many optimizers are built on it.
"""

import weakref
from typing import Any, Callable, Dict, Optional, Tuple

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

    def is_current(self, parameter: torch.Tensor) -> bool:
        grad = parameter.grad
        return grad is not None and grad is self._grad() and _version(grad) == self._version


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
        self._summed_over = 1
        self._earlier_sum: Optional[torch.Tensor] = None
        self._has_hook = self._has_sum_hook = False

    def listen(self, parameter: torch.Tensor, method: Callable[[torch.Tensor], None]) -> None:
        """Calls the method, and no earlier one, whenever backward has added to the gradient."""
        self.listener = weakref.WeakMethod(method)
        if not self._has_hook:
            self._has_hook = True
            parameter.register_post_accumulate_grad_hook(
                unserializable_hook(lambda parameter: self._after_accumulating(parameter))
            )

    @property
    def was_reduced(self) -> bool:
        """Whether any optimizer has reduced the gradient since backward last added to it."""
        return self._reduced is not None

    def is_reduced(self, parameter: torch.Tensor) -> bool:
        """Whether the gradient is the result of a reduction, and has not changed since."""
        return self._reduced is not None and self._reduced.is_current(parameter)

    def mark_reduced(self, parameter: torch.Tensor, summed_over: int) -> None:
        """``summed_over`` is the number of ranks for op=Sum, and 1 for the other ops."""
        self._reduced, self._summed_over = GradientVersion(parameter), summed_over

    def expect_sums(self, parameter: torch.Tensor) -> None:
        """Makes it right for backward to add to a gradient that op=Sum has already reduced."""
        if not self._has_sum_hook:
            self._has_sum_hook = True
            reference = weakref.ref(parameter)
            parameter.register_hook(
                unserializable_hook(lambda _: self._before_accumulating(reference()))
            )

    def divide_sum(self, parameter: Any) -> None:
        """Every rank holds the whole of a sum. Before it is summed again, each keeps its share."""
        if self._summed_over > 1 and self.is_reduced(parameter):
            parameter.grad.div_(self._summed_over)

    def _before_accumulating(self, parameter: Any) -> None:
        # torch.autograd.grad runs this hook too, so the gradient must stay as it is for now.
        is_sum = self._summed_over > 1 and self.is_reduced(parameter)
        self._earlier_sum = parameter.grad.detach().clone() if is_sum else None

    def _after_accumulating(self, parameter: Any) -> None:
        self.accumulations += 1
        self.held = self._reduced = None
        if self._earlier_sum is not None:  # as in divide_sum
            with torch.no_grad():
                parameter.grad.sub_(self._earlier_sum, alpha=1 - 1 / self._summed_over)
            self._earlier_sum = None
        method = self.listener()
        if method and parameter.grad is not None:
            method(parameter)


def state_of(parameter: torch.Tensor) -> ParameterState:
    if parameter not in _states:
        _states[parameter] = ParameterState()
    return _states[parameter]
