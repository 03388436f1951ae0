"""The former modules of names that pickles hold: a DDP model's hook, and a fused optimizer."""

import functools
import importlib
import sys
import types
from typing import Any

# These modules are now in the package `distributed`.
_MOVED = {
    "fused": ("OptimizerHookState", "_Stepper"),
    "hooks": ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook"),
}


def register() -> None:
    """Each loads its successor only when one of its names is asked of it."""
    for former in _MOVED:
        module = types.ModuleType(f"{__package__}.{former}")
        vars(module)["__getattr__"] = functools.partial(_find, former)
        sys.modules[module.__name__] = module


def _find(former: str, name: str) -> Any:
    if name not in _MOVED[former]:
        raise AttributeError(f"module '{__package__}.{former}' has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__package__}.distributed.{former}"), name)
