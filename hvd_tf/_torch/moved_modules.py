"""The former names of modules. Pickles hold them, for a hook, its state or a function."""

import functools
import importlib
import sys
import types
from typing import Any

# By former name, the modules that now have its public classes and functions.
_MOVED = {
    "allgather": ["ops.allgather"],
    "allreduce": ["ops.allreduce"],
    "alltoall": ["ops.alltoall"],
    "broadcast": ["ops.broadcast"],
    "fused": ["distributed.fused"],
    "hooks": ["distributed.hooks"],
    "operation": ["ops.operation"],
    "optimizer": ["training.optimizer"],
    "reducescatter": ["ops.reducescatter"],
    "replicas": ["training.replicas"],
    "signals": ["ops.barrier", "ops.join"],
    "state": ["training.state"],
}


def register() -> None:
    """Each loads its successor only when a name is asked of it."""
    for former in _MOVED:
        module = types.ModuleType(f"{__package__}.{former}")
        vars(module)["__getattr__"] = functools.partial(_find, former)
        sys.modules[module.__name__] = module


def _find(former: str, name: str) -> Any:
    # `inspect` asks every loaded module for __file__ and the like, which must import nothing.
    for successor in [] if name.startswith("__") else _MOVED[former]:
        module = importlib.import_module(f"{__package__}.{successor}")
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module '{__package__}.{former}' has no attribute {name!r}")
