"""What libraries use of ``horovod.common``, which Horovod never made public."""

from typing import Any, List, Sequence

from hvd_tf._core import basics, gpu
from hvd_tf._core.training import grouping

__all__ = [
    "ccl_built",
    "check_extension",
    "ddl_built",
    "gloo_built",
    "gpu_available",
    "mpi_built",
    "nccl_built",
    "num_rank_is_power_2",
    "split_list",
]


def HorovodBasics(*paths: str) -> Any:
    """Its methods are the functions that every framework has."""
    return basics


def check_extension(*arguments: Any) -> None:
    """One install serves every framework, so no extension can be missing."""


def gpu_available(framework: str = "", verbose: bool = False) -> bool:
    return bool(gpu.visible_gpus())


def _taking_verbose(query: Any) -> Any:
    return lambda verbose=False: query()


ccl_built, ddl_built, gloo_built, mpi_built, nccl_built = map(
    _taking_verbose,
    [basics.ccl_built, basics.ddl_built, basics.gloo_built, basics.mpi_built, basics.nccl_built],
)


def num_rank_is_power_2(count: int) -> bool:
    return count > 0 and count & (count - 1) == 0


def split_list(items: Sequence[Any], count: int) -> List[List[Any]]:
    return [
        [items[i] for i in part] for part in grouping.cut(list(range(len(items))), items, count)
    ]
