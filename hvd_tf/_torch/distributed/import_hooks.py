"""Sees the moments at which a trainer would settle on one process, before any group exists.

They are imports, so a finder notices them. It acts only under ``hvdrun``, for a program that has
imported hvd_tf and its subprocesses, or for a strategy that names our back end. Every
``import torch`` loads this file, so it imports the rest on demand.
"""

import importlib.util
import os
import sys
from typing import Any, Callable

from hvd_tf._torch.distributed import trainers
from hvd_tf._torch.distributed.trainers import ACCELERATE, SWITCH

# The method of Lightning's and Fabric's connectors that looks for a cluster.
_LIGHTNING_SEARCH = "_choose_and_init_cluster_environment"
# Every use of hvd_tf or horovod imports this package. PyTorch's entry point does not.
_CORE = "hvd_tf._core"


class _Finder:
    def __init__(self) -> None:
        self._is_searching = self._is_wrapping = False
        self._unwrapped = [*trainers.LIGHTNING_CONNECTORS, ACCELERATE]

    def find_spec(self, name: str, *_: Any) -> Any:
        if name == "mpi4py.MPI":
            _keep_lightning_from_starting_mpi()
        if self._is_searching or not self._is_time_to_wrap(name):
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec:
            spec.loader = _Loader(spec.loader, self._wrap)
        return spec

    def _is_time_to_wrap(self, name: str) -> bool:
        """A script may import a trainer and hvd_tf in either order."""
        if name not in (*self._unwrapped, _CORE) or os.environ.get(SWITCH, "1") != "1":
            return False
        if name == _CORE:
            return not self._is_wrapping and any(each in sys.modules for each in self._unwrapped)
        return _uses_hvd_tf()

    def _wrap(self) -> None:
        self._is_wrapping = True  # the imports below may be the first of _CORE
        try:
            for name in [each for each in self._unwrapped if each in sys.modules]:
                self._unwrapped.remove(name)
                if name == ACCELERATE:
                    from hvd_tf._torch.distributed import hugging_face

                    hugging_face.wrap_set_up()
                else:
                    from hvd_tf._torch.distributed import lightning

                    lightning.wrap_connector(name)
        finally:
            self._is_wrapping = False


class _Loader:
    """Loads a module as its own loader would, and then calls a function."""

    def __init__(self, usual: Any, then: Callable[[], None]) -> None:
        self._usual, self._then = usual, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def exec_module(self, module: Any) -> None:
        self._usual.exec_module(module)
        self._then()


def watch() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _uses_hvd_tf() -> bool:
    if trainers.is_in_or_below_our_job() or _CORE in sys.modules:
        return True
    return _script_has_imported_the_package()


def _script_has_imported_the_package() -> bool:
    """``import hvd_tf`` alone loads nothing that the entry point has not."""
    package = sys.modules["hvd_tf"]
    return any(value is package for value in list(vars(sys.modules["__main__"]).values()))


def _keep_lightning_from_starting_mpi() -> None:
    """Lightning imports ``mpi4py.MPI`` to ask for the job's size, and takes an error for "no MPI".

    With no launcher, that import would start MPI with this process alone, and MPI starts only once.
    In a subprocess of a rank, MPI would abort.
    """
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != _LIGHTNING_SEARCH:
        frame = frame.f_back
    strategy = frame and getattr(frame.f_locals.get("self"), "_strategy_flag", None)
    names_us = getattr(strategy, "_process_group_backend", None) == "hvd_tf"
    if not (names_us or (frame and _uses_hvd_tf())):
        return
    from hvd_tf._core.bootstrap import compat, subprocesses

    if subprocesses.is_child_of_rank():
        raise ImportError("A subprocess of a rank has no place in MPI's job.")
    obstacle = subprocesses.obstacle()
    if obstacle:  # this process may be meant as the rank, so Lightning must not go on alone
        raise RuntimeError(obstacle)
    if names_us and not compat.has_mpi_launcher():
        raise ImportError("The hvd_tf back end starts MPI itself, once the ranks exist.")
