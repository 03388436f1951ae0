"""The ``hvd_tf`` back end of ``torch.distributed``."""

import datetime
import functools
import itertools
import sys
import types
from typing import Any, Dict, List, Optional, Sequence, Union

import torch
import torch.distributed as dist

from hvd_tf._core import job, reductions
from hvd_tf._core.binding import library
from hvd_tf._core.bootstrap import driver_link, registry, startup, torchrun
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._torch import compat
from hvd_tf._torch.distributed import heap, monitored_barrier, short_forms, variables
from hvd_tf._torch.distributed.work import (
    CallOrder,
    Collective,
    Deliver,
    Finished,
    Receive,
    Work,
    timed_out,
)
from hvd_tf._torch.ops import allgather, allreduce, broadcast, memory, reducescatter, send_receive
from hvd_tf._torch.ops.alltoall import Alltoall
from hvd_tf._torch.ops.operation import Operation, reduce_at_once
from hvd_tf._torch.ops.reduction import Reduction

NAME = "hvd_tf"
_OPS = {
    "SUM": reductions.Sum,
    "AVG": reductions.Average,
    "MIN": reductions.Min,
    "MAX": reductions.Max,
    "PRODUCT": reductions.Product,
    "BAND": reductions.BitwiseAnd,
    "BOR": reductions.BitwiseOr,
    "BXOR": reductions.BitwiseXor,
}
_FOR_BOOL = {"SUM": "MAX", "PRODUCT": "MIN"}  # as in Gloo and NCCL
_SUMS = (reductions.Sum, reductions.Average)
# What PyTorch asks a group's back end before it uses an optional feature.
_FEATURES = types.SimpleNamespace(
    supports_splitting=False,
    supports_coalescing=False,
    supports_time_estimate=False,
    supports_tensor_alloc=lambda device: False,
)

Tensors = Sequence[torch.Tensor]


def require_place(rank: int, size: int) -> None:
    """A process that took itself for one of several would otherwise train alone."""
    if (rank, size) != (job.rank(), job.size()):
        raise ValueError(
            f"torch.distributed was given rank={rank} and world_size={size}, but under MPI this "
            f"process is rank {job.rank()} of {job.size()}. Under hvdrun or mpirun, leave "
            "both arguments out. Without those, set MASTER_ADDR and MASTER_PORT or pass a store, "
            "and call init_process_group before hvd.init()."
        )


def _refuse_mpi_of_one(size: int) -> None:
    MPI = sys.modules.get("mpi4py.MPI")
    if size == 1 or job.is_initialized() or driver_link.exists() or not MPI:
        return
    if MPI.Is_initialized() and not MPI.Is_finalized() and MPI.COMM_WORLD.size == 1:
        raise RuntimeError(
            f"torch.distributed was given world_size={size}, but an import of mpi4py.MPI has "
            f"started MPI with this process alone. Start the job with `hvdrun -np {size}`, or "
            "avoid that import. Lightning makes it for a Trainer whose strategy does not name "
            "this back end, unless that has plugins=LightningEnvironment()."
        )


def _op(opts: Any, like: torch.Tensor) -> int:
    return _translate(dist.ReduceOp.SUM if opts is None else opts.reduceOp.op, like.dtype)


@functools.lru_cache(maxsize=None)
def _translate(given: Any, dtype: torch.dtype) -> int:
    """Cached, since pybind11 searches an enum for a value's name."""
    name = given.name
    if name not in _OPS:
        raise ValueError(f"The {NAME} back end reduces with {', '.join(_OPS)}, not {name}.")
    return _OPS[_FOR_BOOL.get(name, name) if dtype == torch.bool else name]


def _copy(outputs: Tensors, flat: torch.Tensor) -> None:
    for output, part in zip(outputs, flat.reshape(-1).split([x.numel() for x in outputs])):
        output.copy_(part.view_as(output))


def _as_row(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.dim() == 1 else tensor.detach().reshape(-1)


def _flat(tensors: Tensors) -> torch.Tensor:
    """Gloo lets the ranks' shapes differ, so only sizes are compared. It copies if it must."""
    parts = list(map(_as_row, tensors))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _copy_back(tensors: Tensors) -> Deliver:
    """For a call in place on each tensor's ``_as_row``."""
    if all(map(torch.Tensor.is_contiguous, tensors)):
        return None

    def deliver(results: Tensors) -> None:
        for tensor, flat in zip(tensors, results):
            if not tensor.is_contiguous():
                _copy([tensor], flat)

    return deliver


def _progress(opts: Any) -> Dict[str, Any]:
    """A caller that waits at once does the work, which saves waking the engine's thread."""
    return {"inline_progress": not compat.is_async(opts)}


class Group(dist.ProcessGroup):
    """Collectives pair up in order, as in every back end, and messages by their tags."""

    _device_types = [torch.device("cpu"), torch.device("cuda")]

    def __init__(self, options: Any, _: Any = None) -> None:
        compat.require_python_backends()
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-overload]
        ranks = options.global_ranks_in_group
        if not ranks and torchrun.needs_store(self.size()):
            torchrun.start(options.store, self.rank(), self.size())
        _refuse_mpi_of_one(self.size())
        startup.init()
        self._topology = job.current()
        self.process_set = registry.among_members(ranks) if ranks else global_process_set
        if not ranks:
            require_place(self.rank(), self.size())
            variables.export()
        self._ranks: List[int] = list(ranks or self.process_set.ranks)
        self._is_sorted = self._ranks == self.process_set.ranks
        self._id, self._order = options.group_id, CallOrder(options.timeout.total_seconds())
        self._monitored_barriers = itertools.count(1)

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

    def _get_backend(self, device: torch.device) -> Any:
        return _FEATURES

    def _key(self) -> str:
        if self._topology.is_elastic and self._topology is not job.current():
            raise RuntimeError(
                "This torch.distributed group is from before a reset of the elastic job. Call "
                "destroy_process_group and init_process_group at the top of the function that "
                "hvd.elastic.run decorates, and build DistributedDataParallel after them."
            )
        return f"<call {self._order.next_number()} of torch.distributed group {self._id}>"

    def _reduction(self, opts: Any, like: torch.Tensor) -> Reduction:
        op = _op(opts, like)
        return Reduction(self._key(), op, self.process_set)

    def _by_job_rank(self, parts: Tensors) -> Tensors:
        """One tensor for each member, in the engine's order. A group may have its own."""
        if self._is_sorted:
            return parts
        return [part for _, part in sorted(zip(self._ranks, parts), key=lambda pair: pair[0])]

    def _blocks(self, tensor: torch.Tensor, rows: Sequence[int] = ()) -> Tensors:
        """As ``_by_job_rank``, for a tensor that holds all members' parts."""
        if self._is_sorted:
            return [tensor]
        whole = tensor.detach()
        return self._by_job_rank(
            whole.split(list(rows)) if rows else whole.view(self.size(), -1).unbind()
        )

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        first = tensors[0]
        heap.notice_bucket(first)
        if len(tensors) == 1 and self._order.may_end_at_once(opts) and memory.is_plain(first):
            op, key, seconds = _op(opts, first), self._key(), self._order.seconds_for(opts)
            if not reduce_at_once(first, key, op, self.process_set, seconds):
                raise timed_out(key, seconds)
            return Finished(tensors)
        how = self._reduction(opts, first)
        if first.is_sparse:
            operation = allreduce.start_sparse(first, how).then(torch.Tensor.coalesce)
            return Collective(self._order, opts, operation, tensors, first.copy_)
        flats = list(map(_as_row, tensors))
        operation = allreduce.start(flats, how, in_place=True, **_progress(opts))
        return Collective(self._order, opts, operation, tensors, _copy_back(tensors))

    allreduce_coalesced = allreduce  # type: ignore[assignment]

    def reduce(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        if self.rank() == opts.rootRank:
            return self.allreduce(tensors, opts=opts)
        how = self._reduction(opts, tensors[0])
        operation = allreduce.start(list(map(_as_row, tensors)), how, **_progress(opts))
        return Collective(self._order, opts, operation, tensors)

    def broadcast(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        flats, root = list(map(_as_row, tensors)), self._ranks[opts.rootRank]
        operation = broadcast.start(
            flats, root, self._key(), self.process_set, in_place=True, **_progress(opts)
        )
        return Collective(self._order, opts, operation, tensors, _copy_back(tensors))

    def _scattering(
        self, opts: Any, operation: Operation, outputs: Tensors, targets: Sequence[Tensors]
    ) -> Collective:
        """Each of the operation's results is cut up and copied to its list of targets."""

        def deliver(results: Tensors) -> None:
            for parts, flat in zip(targets, results):
                _copy(parts, flat)

        return Collective(self._order, opts, operation, outputs, deliver)

    def _allgather(self, inputs: Tensors) -> Operation:
        return allgather.start(list(map(_as_row, inputs)), self._key(), self.process_set)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        targets = [self._by_job_rank(parts) for parts in outputs]
        return self._scattering(opts, self._allgather(inputs), sum(outputs, []), targets)

    gather = allgather  # type: ignore[assignment]

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self.allgather([list(parts) for parts in zip(*outputs)], inputs, opts=opts)

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        targets = [self._blocks(output) for output in outputs]
        return self._scattering(opts, self._allgather(inputs), outputs, targets)

    def _reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Any:
        operation = reducescatter.start(list(map(_flat, inputs)), self._reduction(opts, outputs[0]))
        return self._scattering(opts, operation, outputs, [[output] for output in outputs])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        parts = self._by_job_rank(inputs[0])
        sizes = [part.numel() for part in parts]
        if len(set(sizes)) == 1 and _op(opts, outputs[0]) in _SUMS:
            return self._reduce_scatter(outputs, [parts], opts)
        # The engine's reducescatter cuts equal blocks, and only sums.
        operation = allreduce.start([_flat(parts)], self._reduction(opts, outputs[0]))
        mine = self.process_set.rank()
        operation.then(lambda results: [results[0].split(sizes)[mine]])
        return self._scattering(opts, operation, outputs, [outputs])

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        if _op(opts, output) in _SUMS:
            return self.reduce_scatter_single_coalesced([output], [input], opts)
        return self.reduce_scatter([output], [input.reshape(self.size(), -1).unbind()], opts=opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._reduce_scatter(outputs, [self._blocks(x.contiguous()) for x in inputs], opts)

    def _alltoall(self, outputs: Tensors, targets: Tensors, inputs: Tensors, opts: Any) -> Any:
        call = Alltoall([part.numel() for part in inputs], self._key(), self.process_set)
        return self._scattering(opts, call.start([_flat(inputs)]), outputs, [targets])

    def all_to_all_single(
        self, output: Any, input: Any, received: Any, sent: Any, opts: Any = None
    ) -> Any:
        targets = self._blocks(output, received)
        if not self._is_sorted:
            return self._alltoall([output], targets, self._blocks(input.contiguous(), sent), opts)
        operation = Alltoall(sent or None, self._key(), self.process_set).start([input])
        return self._scattering(opts, operation, [output], [targets])

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return self._alltoall(outputs, self._by_job_rank(outputs), self._by_job_rank(inputs), opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        parts = inputs[0] if inputs else [outputs[0].new_empty(0)] * self.size()
        return self._alltoall(outputs, outputs, self._by_job_rank(parts), opts)

    def barrier(self, opts: Any = None) -> Any:  # type: ignore[override]
        operation = Operation(library.BARRIER, [], self._key(), self.process_set, **_progress(opts))
        return Collective(self._order, opts, operation, [])

    def monitored_barrier(
        self, timeout: Union[datetime.timedelta, float, None] = None, wait_all_ranks: bool = False
    ) -> None:
        name = f"<monitored barrier {next(self._monitored_barriers)} of group {self._id}>"
        if isinstance(timeout, datetime.timedelta):
            timeout = timeout.total_seconds()
        seconds = self._order.seconds if timeout is None else timeout
        monitored_barrier.run(name, self.process_set, self._ranks, seconds, wait_all_ranks)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._order.seconds = timeout.total_seconds()

    def _message_name(self, tag: int) -> str:
        return f"<tag {tag} of torch.distributed group {self._id}>"

    def send(self, tensors: Any, dst: int, tag: int) -> Any:  # type: ignore[override]
        name, peer = self._message_name(tag), self._ranks[dst]
        message = send_receive.start_send(_flat(tensors), peer, name, self.process_set)
        return Work(message, tensors, None, self._order.seconds)

    def recv(self, tensors: Any, src: Optional[int], tag: int) -> Any:  # type: ignore[override]
        peer = library.ANY_SOURCE if src is None else self._ranks[src]
        name = self._message_name(tag)
        message = send_receive.start_recv(_flat(tensors), peer, name, self.process_set)
        return Receive(message, tensors[0], _copy_back(tensors), self._ranks, self._order.seconds)

    def recv_anysource(self, tensors: Any, tag: int) -> Any:
        return self.recv(tensors, None, tag)


compat.eager_methods(Group)
short_forms.add_to(Group)
compat.add_older_method_names(Group)
