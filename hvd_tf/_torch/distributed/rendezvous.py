"""Lets ``init_process_group("hvd_tf")`` take its ranks from MPI, with no address or port."""

import sys
from typing import Any, Iterator, NoReturn

import torch.distributed as dist
from torch.distributed.rendezvous import _rendezvous_handlers

from hvd_tf._core import job
from hvd_tf._core.bootstrap import startup
from hvd_tf._torch.distributed import backend


class _NoStore(dist.Store):
    """Another back end would wait here for keys that no other process can set."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            f'init_process_group("{backend.NAME}") makes no store. For groups of another back end, '
            'also pass init_method="tcp://HOST:PORT", rank and world_size.'
        )

    set = get = add = wait = check = compare_set = _refuse  # type: ignore[assignment]


_store = _NoStore()  # PyTorch keeps no reference to its Python side


def register() -> None:
    dist.Backend.register_backend(backend.NAME, backend.Group, True, ["cpu", "cuda"])
    usual = _rendezvous_handlers["env"]

    def handler(url: str, **options: Any) -> Iterator[Any]:
        if not _is_for_our_backend():
            return usual(url, **options)
        startup.init()
        return iter([(_store, job.rank(), job.size())])

    _rendezvous_handlers["env"] = handler


def _is_for_our_backend() -> bool:
    """PyTorch does not tell a handler which back end it is for."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "init_process_group":
        frame = frame.f_back
    return frame is not None and backend.NAME in str(frame.f_locals.get("backend"))
