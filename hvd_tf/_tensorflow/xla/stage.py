"""Describes collectives to the custom call, in the format that ``configuration.h`` reads."""

from typing import Any, List, NamedTuple, Sequence

from hvd_tf._core import job
from hvd_tf._core.binding import library as engine
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import nodes, xla_shapes

_EARLY_BYTES = 64 << 10


class Assumption(NamedTuple):
    """An answer that is compiled in. Each run checks it, since a model may be loaded elsewhere."""

    what: str
    set_id: int
    value: int


def assume(what: str, set_id: int) -> Assumption:
    job.current()
    return Assumption(what, set_id, engine.engine().hvdtf_query(what.encode(), set_id))


class Collective:
    """One of our ops. Its graph has the shapes, which a function's definition leaves out."""

    def __init__(self, op: Any) -> None:
        self._attributes = attributes = op.node_def.attr
        self.kind = nodes.kind_of(op.type)
        self.set_id, self._key = nodes.key_of(op.node_def)
        count = len(attributes["T"].list.type)
        self.tensors = list(op.inputs[:count])
        has_splits = self.kind == "alltoall" and not attributes["equal"].b
        xla_shapes.check(self.kind, self._key, self.tensors, has_splits)
        self.counters = list(op.inputs[count : count + len(attributes["Q"].list.type)])
        known = [output.shape for output in op.outputs[:count]]
        self.results = xla_shapes.of_results(self.kind, self.set_id, self.tensors, known)
        self._are_first_rows_read = self.kind == "allgather" and _is_read(op.outputs[-1])

    def gains_by_leaving_early(self) -> bool:
        """That takes two more copies, which cost as much as a whole allreduce on one host."""
        size = sum(x.shape.num_elements() * x.dtype.size for x in self.tensors)
        has_peers = job.is_initialized() and job.size() > job.local_size()
        return self.kind == "allreduce" and size >= _EARLY_BYTES and has_peers

    def last_output(self) -> Any:
        """The constant that follows the tensors of an allgather or an alltoall, or else None."""
        if self.kind == "allgather":
            return tf.make_tensor_proto(self._first_rows(), tf.int64)
        if self.kind == "alltoall":
            size = xla_shapes.size(self.set_id)
            return tf.make_tensor_proto([self.results[0][0] // size] * size, tf.int32)
        return None

    def _first_rows(self) -> List[int]:
        return [xla_shapes.block(result[0], self.set_id).start for result in self.results]

    def fields(self) -> Any:
        attributes = self._attributes
        scales = [attributes[x].f if x in attributes else 1 for x in ("prescale", "postscale")]
        labels = [label.decode() for label in attributes["labels"].list.s]
        first_rows = self._first_rows() if self._are_first_rows_read else [-1] * len(self.tensors)
        tensors = [
            (
                tensor.dtype.name,
                tensor.shape.as_list(),
                tensor.shape.num_elements() * tensor.dtype.size,
                result[0] if self.kind in xla_shapes.WITH_OTHER_ROWS else -1,
                first_row,
            )
            for tensor, result, first_row in zip(self.tensors, self.results, first_rows)
        ]
        return (
            getattr(engine, self.kind.upper()),
            self.set_id,
            attributes["reduction"].i,
            attributes["root_rank"].i,
            attributes["wire"].s.decode(),
            *scales,
            self._key,
            attributes["origin"].s.decode(),
            xla_shapes.with_rows_label(self.kind, labels, self.results),
            tensors,
            [counter.dtype.size for counter in self.counters],
        )


def _is_read(tensor: Any) -> bool:
    return bool(tensor.consumers()) or any(tensor is output for output in tensor.graph.outputs)


def configuration(assumptions: Sequence[Assumption], collectives: Sequence[Collective]) -> bytes:
    return _encoded((list(assumptions), [each.fields() for each in collectives]))


def _encoded(value: Any) -> bytes:
    if isinstance(value, tuple):
        return b" ".join(map(_encoded, value))
    if isinstance(value, list):
        return _encoded((len(value), *value))
    if isinstance(value, str):
        return b"%d %s" % (len(value.encode()), value.encode())
    return str(value).encode()
