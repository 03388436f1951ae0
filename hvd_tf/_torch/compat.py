"""Everything that depends on PyTorch's version or on its private names."""

import ctypes
import inspect
import sys
from typing import Any, Callable, Dict, Tuple, TypeVar

import torch

from hvd_tf._core import tested_versions

_VERSION = tested_versions.minor_release(torch.__version__)
tested_versions.note("PyTorch", torch.__version__)

# The function of distributed_c10d that makes every group.
GROUP_MAKER = "_new_process_group_helper"
# The method of DistributedDataParallel that takes one of the hooks in C++.
BUILTIN_HOOK_SETTER = "_register_builtin_comm_hook"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Keeps ``torch.compile`` out of the function, and of all that it calls.

    The engine takes addresses, which traced tensors lack. ``torch.compiler.disable`` would import
    the compiler, which takes seconds, and add a wrapper to every call. This marks the function's
    code, so it goes below any decorator that wraps.
    """
    return _hide_from_dynamo(function, "SKIP")


def untraced(function: _Function) -> _Function:
    """As ``eager``, but what the function calls may still be compiled."""
    return _hide_from_dynamo(function, "DEFAULT")


def eager_methods(*classes: type) -> None:
    for each in classes:
        for member in filter(inspect.isfunction, vars(each).values()):
            eager(member)


def _hide_from_dynamo(function: Any, for_callees: str) -> Any:
    frames: Any = torch._C._dynamo.eval_frame  # type: ignore[attr-defined]
    if hasattr(frames, "set_code_exec_strategy"):  # the first releases that we support lack it
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, getattr(action, for_callees))
        frames.set_code_exec_strategy(function.__code__, strategy)
        function._torchdynamo_disable = True  # a traced caller ends its graph here
    return function


def version_of(tensor: torch.Tensor) -> int:
    """Counts the tensor's changes in place, except those made through ``.data``."""
    return tensor._version


def watch_writes(tensor: torch.Tensor) -> bool:
    """Starts ``is_unwritten``. False for memory that PyTorch did not allocate in the usual way.

    It marks the storage as copy-on-write. No copy is ever made, since the clone is gone at once,
    but asking for a writable address takes the mark off, through whichever alias.
    """
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def is_unwritten(tensor: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def has_step_hooks(optimizer: Any) -> bool:
    module = sys.modules["torch.optim.optimizer"]
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or module._global_optimizer_pre_hooks
        or module._global_optimizer_post_hooks
    )


def step_without_hooks(optimizer_class: Any) -> Callable[..., Any]:
    return inspect.unwrap(optimizer_class.step, stop=lambda step: not hasattr(step, "hooked"))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def references_to(storage: torch.UntypedStorage) -> Tuple[int, int]:
    """How often C++ objects, such as tensors, and Python objects refer to the storage."""
    return _use_count(storage._cdata), sys.getrefcount(storage)


def _use_count(address: int) -> int:
    if _VERSION >= (2, 8):
        return torch._C._storage_Use_Count(address)
    # Earlier, only CUDA builds have that function. In c10/util/intrusive_ptr.h of 2.4 to 2.7, the
    # count is the first member, after the pointer to the virtual functions.
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


def require_python_backends() -> None:
    """Before 2.7, C++ drops the Python half of a ``Work``, and then fails or waits for ever."""
    if _VERSION < (2, 7):
        raise RuntimeError(
            "The hvd_tf back end of torch.distributed needs PyTorch 2.7, but this is "
            f"{torch.__version__}. Use hvd.DistributedOptimizer, or ddp.allreduce_hook over Gloo."
        )


def rendezvous_handlers() -> Dict[str, Callable[..., Any]]:
    """By URL scheme. PyTorch's public function can add a handler, but not replace one."""
    from torch.distributed.rendezvous import _rendezvous_handlers

    return _rendezvous_handlers


def is_in(store: Any, underlying: Any) -> bool:
    """Whether the store is a prefix of that one."""
    return getattr(store, "_underlying_non_prefix_store", None) is underlying


def add_older_method_names(group_class: Any) -> None:
    """These methods of ``ProcessGroup`` had other names before PyTorch 2.13."""
    group_class._allgather_base = group_class.all_gather_single
    group_class._reduce_scatter_base = group_class.reduce_scatter_single
    group_class.alltoall_base = group_class.all_to_all_single
    group_class.allgather_into_tensor_coalesced = group_class.all_gather_single_coalesced
    group_class.reduce_scatter_tensor_coalesced = group_class.reduce_scatter_single_coalesced


def call_after_backward(function: Any) -> None:
    """Runs the function at the end of the backward pass that is under way."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(function)


def is_async(options: Any) -> bool:
    """Whether ``torch.distributed`` hands the work to its caller. Old versions do not say."""
    return getattr(options, "asyncOp", True)
