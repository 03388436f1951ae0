"""Lets ``init_process_group("hvd_tf")`` take its ranks from MPI, with no address or port."""

import contextvars
import functools
import os
import urllib.parse
from typing import Any, Dict, Iterator, NoReturn, Optional

import torch.distributed as dist

from hvd_tf._core import job
from hvd_tf._core.bootstrap import startup
from hvd_tf._torch import compat
from hvd_tf._torch.distributed import backend

# What init_process_group was asked for. PyTorch does not pass that on to a rendezvous handler.
_backend: "contextvars.ContextVar[Optional[str]]" = contextvars.ContextVar("backend", default=None)


class _NoStore(dist.Store):
    """Another back end would wait here for keys that no other process can set."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            f'Only the "{backend.NAME}" back end works without a store. For groups of another, '
            'give init_process_group an init_method="tcp://HOST:PORT", a rank and a world_size.'
        )

    set = get = add = wait = check = compare_set = _refuse  # type: ignore[assignment]


_store = _NoStore()  # PyTorch keeps no reference to its Python side


def register() -> None:
    dist.Backend.register_backend(backend.NAME, backend.Group, True, ["cpu", "cuda"])
    handlers = compat.rendezvous_handlers()
    usual_handler, usual_init = handlers["env"], dist.init_process_group

    def handler(url: str, **options: Any) -> Iterator[Any]:
        stated = dict(urllib.parse.parse_qsl(urllib.parse.urlparse(url).query))
        if not _is_for_our_backend(stated):
            return usual_handler(url, **options)
        startup.init()
        backend.require_place(
            int(stated.get("rank", job.rank())),
            int(stated.get("world_size", job.size())),
            job.rank(),
            job.size(),
        )
        return iter([(_store, job.rank(), job.size())])

    @functools.wraps(usual_init)
    def init_process_group(backend: Optional[str] = None, *args: Any, **kwargs: Any) -> None:
        token = _backend.set(str(backend).lower())
        try:
            usual_init(backend, *args, **kwargs)
        finally:
            _backend.reset(token)

    handlers["env"] = handler
    dist.init_process_group = init_process_group  # type: ignore[assignment]


def _is_for_our_backend(stated: Dict[str, str]) -> bool:
    asked = _backend.get()
    if asked is not None:
        return backend.NAME in asked
    # The script imported init_process_group by name before this module. PyTorch's handler then
    # gets whatever it is able to serve, and our back end works with its store too.
    variables = {name.upper() for name in stated} | {k for k, v in os.environ.items() if v}
    return not {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"} <= variables
