"""The ``hvd_tf`` back end of ``torch.distributed``."""

from typing import Any, Sequence

import torch
import torch.distributed as dist

from hvd_tf._core import reductions
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import registry, startup
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._torch import compat
from hvd_tf._torch.distributed.work import CallOrder, Work
from hvd_tf._torch.ops import allgather, allreduce, broadcast, reducescatter
from hvd_tf._torch.ops.alltoall import Alltoall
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


def require_place(rank: int, size: int, our_rank: Any, our_size: Any) -> None:
    """A process that took itself for one of several would otherwise train alone."""
    if (rank, size) != (our_rank, our_size):
        raise ValueError(
            f"torch.distributed was given rank={rank} and world_size={size}, but under MPI this "
            f"process is rank {our_rank} of {our_size}. Start the job with `hvdrun -np N` or "
            "mpirun, and leave both arguments out."
        )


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
        require_place(self.rank(), self.size(), self.process_set.rank(), self.process_set.size())
        self._id, self._order = options.group_id, CallOrder()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._id

    def setGroupName(self, name: str) -> None:
        self._id = name

    def getGroupDesc(self) -> str:
        return NAME

    def setGroupDesc(self, description: str) -> None:
        """PyTorch sets a description, which this back end has no use for."""

    def _key(self) -> str:
        return f"<call {self._order.next_number()} of torch.distributed group {self._id}>"

    def _reduction(self, opts: Any) -> Reduction:
        given = getattr(opts, "reduceOp", opts) or dist.ReduceOp.SUM
        name = getattr(given, "op", given).name
        if name not in _OPS:
            raise ValueError(f"The {NAME} back end reduces with {', '.join(_OPS)}, not {name}.")
        return Reduction(self._key(), _OPS[name], self.process_set)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        how = self._reduction(opts)
        if not tensors[0].is_sparse:
            return Work(self._order, opts, allreduce.start(tensors, how, in_place=True), tensors)
        return Work(
            self._order, opts, allreduce.start_sparse(tensors[0], how), tensors, tensors[0].copy_
        )

    allreduce_coalesced = allreduce  # type: ignore[assignment]

    def reduce(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        is_root = self.rank() == opts.rootRank
        operation = allreduce.start(tensors, self._reduction(opts), in_place=is_root)
        return Work(self._order, opts, operation, tensors)

    def broadcast(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        root = self.process_set.ranks[opts.rootRank]
        return Work(
            self._order,
            opts,
            broadcast.start(tensors, root, self._key(), self.process_set, in_place=True),
            tensors,
        )

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        operation = allgather.start([inputs[0].reshape(-1)], self._key(), self.process_set)
        targets = outputs[0] if outputs else []
        return Work(
            self._order,
            opts,
            operation,
            targets,
            (lambda xs: _copy(targets, xs[0])) if targets else None,
        )

    gather = allgather  # type: ignore[assignment]

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        return self.allgather([[output]], [input], opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_single(outputs[0], _flat(inputs[0]), opts)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        operation = reducescatter.start([input.reshape(-1)], self._reduction(opts))
        return Work(
            self._order, opts, operation, [output], lambda results: _copy([output], results[0])
        )

    def _alltoall(self, outputs: Sequence[Any], input: Any, splits: Any, opts: Any) -> Any:
        operation = Alltoall(splits, self._key(), self.process_set).start([input])
        return Work(
            self._order, opts, operation, outputs, lambda results: _copy(outputs, results[0])
        )

    def all_to_all_single(
        self, output: Any, input: Any, received: Any, sent: Any, opts: Any = None
    ) -> Any:
        return self._alltoall([output], input, sent or None, opts)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return self._alltoall(outputs, _flat(inputs), [tensor.numel() for tensor in inputs], opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        return self.alltoall(
            outputs, inputs[0] if inputs else [outputs[0].new_empty(0)] * self.size(), opts
        )

    def barrier(self, opts: Any = None) -> Any:  # type: ignore[override]
        return Work(
            self._order, opts, Operation(library.BARRIER, [], self._key(), self.process_set), []
        )

    def send(self, *_: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"The {NAME} back end has collectives only, not send and recv.")

    recv = recv_anysource = send  # type: ignore[assignment]


compat.add_older_method_names(Group)
