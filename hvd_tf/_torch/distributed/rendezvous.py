"""Registers the back end, and lets it take its ranks from MPI, with no address or port."""

import contextvars
import functools
import inspect
import os
import urllib.parse
from typing import Any, Callable, Dict, Iterator, Optional

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from hvd_tf._core import job
from hvd_tf._core.bootstrap import startup, subprocesses, torchrun
from hvd_tf._torch import compat
from hvd_tf._torch.distributed import backend, stores

# What init_process_group was asked for. PyTorch does not pass that on to a rendezvous handler.
_backend: "contextvars.ContextVar[Optional[str]]" = contextvars.ContextVar("backend", default=None)


@functools.lru_cache(maxsize=None)
def register() -> None:
    setattr(dist.Backend, backend.NAME.upper(), backend.NAME)  # in place of entry_point's
    dist.Backend.register_backend(backend.NAME, backend.Group, True, ["cpu", "cuda"])
    handlers = compat.rendezvous_handlers()
    handlers["env"] = functools.partial(_handle_env, handlers["env"])
    _wrap(dist, "init_process_group", _init_process_group)
    _wrap(dist, "monitored_barrier", _monitored_barrier)
    _wrap(distributed_c10d, "monitored_barrier", _monitored_barrier)
    _wrap(distributed_c10d, compat.GROUP_MAKER, _make_group)
    _wrap(DistributedDataParallel, compat.BUILTIN_HOOK_SETTER, _set_builtin_hook)


def _wrap(module: Any, name: str, ours: Callable[[Any, Dict[str, Any]], Any]) -> None:
    """``ours`` gets the call of PyTorch's function, and its arguments, which it may change."""
    usual = getattr(module, name)

    @functools.wraps(usual)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(usual).bind(*args, **kwargs)
        return ours(lambda: usual(*bound.args, **bound.kwargs), bound.arguments)

    setattr(module, name, wrapper)


def _init_process_group(usual: Any, arguments: Dict[str, Any]) -> None:
    token = _backend.set(str(arguments.get("backend")).lower())
    try:
        usual()
    finally:
        _backend.reset(token)


def _monitored_barrier(usual: Any, arguments: Dict[str, Any]) -> None:
    """PyTorch's function refuses every back end but Gloo."""
    group = arguments.get("group") or dist.group.WORLD
    if not isinstance(group, backend.Group):
        return usual()
    return group.monitored_barrier(arguments.get("timeout"), arguments.get("wait_all_ranks", False))


def _set_builtin_hook(usual: Any, arguments: Dict[str, Any]) -> None:
    """The fp16 hook in C++ cannot read a future that Python made. Its twin in Python can."""
    model, is_fp16 = (
        arguments["self"],
        arguments["comm_hook_type"] == dist.BuiltinCommHookType.FP16_COMPRESS,
    )
    if is_fp16 and isinstance(model.process_group, backend.Group):
        return model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
    return usual()


def _make_group(usual: Any, arguments: Dict[str, Any]) -> Any:
    """Gives a group of another back end the store that a job under MPI lacks."""
    if arguments["backend"] != backend.NAME and compat.is_in(arguments["store"], stores.NO_STORE):
        ranks = arguments["global_ranks_in_group"] or range(job.size())
        if job.rank() in ranks:
            arguments["store"] = stores.among(ranks, arguments["timeout"])
    return usual()


def _handle_env(usual: Any, url: str, **options: Any) -> Iterator[Any]:
    stated = dict(urllib.parse.parse_qsl(urllib.parse.urlparse(url).query))
    variables = {**os.environ, **{name.upper(): value for name, value in stated.items()}}
    if not _takes_ranks_from_mpi(variables):
        if backend.NAME in (_backend.get() or ""):
            subprocesses.require_free_place_in_store(variables)
        return usual(url, **options)
    startup.init()
    backend.require_place(
        int(stated.get("rank", job.rank())),
        int(stated.get("world_size", job.size())),
    )
    return iter([(stores.NO_STORE, job.rank(), job.size())])


def _takes_ranks_from_mpi(variables: Dict[str, str]) -> bool:
    if not all(map(variables.get, torchrun.VARIABLES)):
        return backend.NAME in (_backend.get() or backend.NAME)
    # No name means that the script imported init_process_group before this module. PyTorch's
    # handler then gets whatever it is able to serve, and our back end works with its store too.
    return backend.NAME in (_backend.get() or "") and not (
        torchrun.has_started() or torchrun.needs_store(int(variables["WORLD_SIZE"]))
    )
