"""The ``hvd_tf`` back end of ``torch.distributed``."""

import itertools
import threading
from typing import Any, Callable, List, Optional, Sequence

import torch
import torch.distributed as dist

from hvd_tf._core import reductions
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import registry, startup
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._torch.distributed import futures
from hvd_tf._torch.ops import allgather, allreduce, broadcast
from hvd_tf._torch.ops.alltoall import Swap
from hvd_tf._torch.ops.operation import Operation
from hvd_tf._torch.ops.reduction import Reduction

NAME = "hvd_tf"
_OPS = {
    "SUM": reductions.Sum,
    "AVG": reductions.Average,
    "MIN": reductions.Min,
    "MAX": reductions.Max,
    "PRODUCT": reductions.Product,
}


class _Work(dist.Work):
    """``deliver`` takes the operation's result, and writes it to the outputs."""

    def __init__(
        self,
        operation: Operation,
        outputs: Sequence[Any],
        deliver: Optional[Callable[[Any], Any]] = None,
    ) -> None:
        super().__init__()
        self._operation, self._outputs, self._deliver = operation, list(outputs), deliver
        self._lock = threading.Lock()
        self._is_delivered = False

    def result(self) -> List[Any]:
        with self._lock:
            if not self._is_delivered:
                value = self._operation.result()
                if self._deliver:
                    with torch.no_grad():
                        self._deliver(value)
                self._is_delivered = True
        return self._outputs

    def wait(self, timeout: Any = None) -> bool:
        self.result()
        return True

    def is_completed(self) -> bool:
        return self._operation.is_done() and self.wait()

    def get_future(self) -> Any:
        return futures.of(self.result, self._outputs)


def _copy(outputs: Sequence[torch.Tensor], flat: torch.Tensor) -> None:
    for output, part in zip(outputs, flat.reshape(-1).split([x.numel() for x in outputs])):
        output.copy_(part.view_as(output))


def _flat(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


class Group(dist.ProcessGroup):
    """Calls pair up in order, as in every back end."""

    def __init__(self, options: Any, _: Any = None) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-overload]
        startup.init()
        ranks = options.global_ranks_in_group
        self.process_set = registry.among_members(ranks) if ranks else global_process_set
        ours, theirs = (
            (self.process_set.rank(), self.process_set.size()),
            (self.rank(), self.size()),
        )
        if ours != theirs:
            raise ValueError(f"torch.distributed has (rank, size) {theirs}, but MPI has {ours}.")
        self._id, self._calls = options.group_id, itertools.count(1)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._id

    def setGroupName(self, name: str) -> None:
        self._id = name

    def getGroupDesc(self) -> str:
        return NAME

    def setGroupDesc(self, description: str) -> None:
        """Only the name is used."""

    def _key(self) -> str:
        return f"<call {next(self._calls)} of torch.distributed group {self._id}>"

    def _reduction(self, opts: Any) -> Reduction:
        given = getattr(opts, "reduceOp", opts) or dist.ReduceOp.SUM
        name = getattr(given, "op", given).name
        if name not in _OPS:
            raise ValueError(f"The {NAME} back end reduces with {', '.join(_OPS)}, not {name}.")
        return Reduction(self._key(), _OPS[name], 1, 1, self.process_set)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        how = self._reduction(opts)
        if not tensors[0].is_sparse:
            return _Work(how.start(tensors, in_place=True), tensors)
        return _Work(
            allreduce.start_sparse(tensors[0], how.name, how.op, how.process_set),
            tensors,
            tensors[0].copy_,
        )

    allreduce_coalesced = allreduce  # type: ignore[assignment]

    def reduce(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        is_root = self.rank() == opts.rootRank
        return _Work(self._reduction(opts).start(tensors, in_place=is_root), tensors)

    def broadcast(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        root = self.process_set.ranks[opts.rootRank]
        return _Work(
            broadcast.start(tensors, root, self._key(), self.process_set, in_place=True), tensors
        )

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        operation = allgather.start([inputs[0].reshape(-1)], self._key(), self.process_set)
        targets = outputs[0] if outputs else []
        return _Work(operation, targets, (lambda xs: _copy(targets, xs[0])) if targets else None)

    gather = allgather  # type: ignore[assignment]

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        return self.allgather([[output]], [input])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_single(outputs[0], _flat(inputs[0]), opts)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        operation = self._reduction(opts).start([input.reshape(-1)], library.REDUCESCATTER)
        return _Work(operation, [output], lambda results: _copy([output], results[0]))

    def _swap(self, outputs: Sequence[Any], input: Any, splits: Any) -> Any:
        operation = Swap(splits, self._key(), self.process_set).start([input])
        return _Work(operation, outputs, lambda results: _copy(outputs, results[0]))

    def all_to_all_single(
        self, output: Any, input: Any, received: Any, sent: Any, opts: Any = None
    ) -> Any:
        return self._swap([output], input, sent or None)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return self._swap(outputs, _flat(inputs), [tensor.numel() for tensor in inputs])

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        return self.alltoall(
            outputs, inputs[0] if inputs else [outputs[0].new_empty(0)] * self.size()
        )

    def barrier(self, opts: Any = None) -> Any:  # type: ignore[override]
        return _Work(Operation(library.BARRIER, [], self._key(), self.process_set), [])

    def send(self, *_: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"The {NAME} back end has collectives only, not send and recv.")

    recv = recv_anysource = send  # type: ignore[assignment]
    # Their names before PyTorch 2.13.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
