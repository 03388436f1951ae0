"""Sees the two moments at which a trainer would settle on one process, before any group exists.

Both are imports, so a finder notices them. It acts only under ``hvdrun``, or for a strategy that
names our back end. Every ``import torch`` loads this file, so it imports the rest on demand.
"""

import importlib.util
import os
import sys
from typing import Any

# hvdrun's variables, for a fixed job and for an elastic one.
_SET_BY_HVDRUN = ("_HVD_TF_MARK", "_HVD_TF_DRIVER")
# The method of Lightning's and Fabric's connectors that looks for a cluster.
_LIGHTNING_SEARCH = "_choose_and_init_cluster_environment"


class _Finder:
    _is_searching = False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name == "mpi4py.MPI":
            _keep_lightning_from_starting_mpi()
        if name != "accelerate.state" or self._is_searching or not _is_rank_of_hvdrun():
            return None
        from hvd_tf._torch.distributed import hugging_face

        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec:
            spec.loader = hugging_face.Loader(spec.loader)
        return spec


def watch() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _is_rank_of_hvdrun() -> bool:
    """A torchrun inside hvdrun tells the trainers about its own job."""
    return any(map(os.environ.get, _SET_BY_HVDRUN)) and "TORCHELASTIC_RUN_ID" not in os.environ


def _keep_lightning_from_starting_mpi() -> None:
    """Lightning imports ``mpi4py.MPI`` to ask for the job's size, and takes an error for "no MPI".

    With no launcher, that import would start MPI with this process alone, and MPI starts only once.
    """
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != _LIGHTNING_SEARCH:
        frame = frame.f_back
    strategy = frame and getattr(frame.f_locals.get("self"), "_strategy_flag", None)
    if getattr(strategy, "_process_group_backend", None) != "hvd_tf":
        return
    from hvd_tf._core.bootstrap import compat

    if not compat.has_mpi_launcher():
        raise ImportError("The hvd_tf back end starts MPI itself, once the ranks exist.")
