"""Makes ``GradScaler`` call a distributed optimizer before it looks for overflows.

Otherwise only the rank that overflowed would skip the step and lower its scale. PyTorch offers no
hook for this: the ``grad_scaler`` argument of ``step`` is deprecated, and an optimizer that takes
it cannot have its gradients clipped by Lightning.
"""

import functools
import weakref
from typing import Any, Callable

import torch

from hvd_tf._torch import compat

_latest: Callable[[], Any] = lambda: None  # noqa: E731  (a weak reference)


def latest() -> Any:
    """The one that last scaled a loss, for an optimizer that reduces before it meets its scaler."""
    return _latest()


@functools.lru_cache(maxsize=None)
def note_scaling() -> None:
    scaler_class: Any = torch.amp.GradScaler
    method = scaler_class.scale

    @functools.wraps(method)
    @compat.untraced
    def scale(self: Any, outputs: Any) -> Any:
        global _latest
        _latest = weakref.ref(self)
        return method(self, outputs)

    scaler_class.scale = scale


@functools.lru_cache(maxsize=None)
def wrap_methods() -> None:
    scaler_class: Any = torch.amp.GradScaler
    scaler_class.unscale_ = _wrap(scaler_class.unscale_, ends_step=False)
    scaler_class.step = _wrap(scaler_class.step, ends_step=True)


def _wrap(method: Callable[..., Any], ends_step: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    @compat.untraced
    def wrapper(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.is_enabled() and hasattr(optimizer, "_hvd_before_scaler")):
            return method(self, optimizer, *args, **kwargs)
        if optimizer._hvd_replica:
            optimizer._hvd_replica.note_scaler(self)
        optimizer._hvd_before_scaler()
        try:
            result = method(self, optimizer, *args, **kwargs)
        finally:
            if ends_step:
                optimizer._hvd_end_step()
        if ends_step:
            optimizer._hvd_after_scaler()
        return result

    return wrapper
