"""What XLA can express: a few kinds of collective, on shapes that are known while tracing."""

from typing import Any, Dict, List, Optional, Sequence

from hvd_tf._core import job
from hvd_tf._core.bootstrap import registry
from hvd_tf._tensorflow.compat import tf

WITH_OTHER_ROWS = ("allgather", "alltoall", "reducescatter")
_KINDS = ("allreduce", "broadcast", "barrier", *WITH_OTHER_ROWS)
_ROWS_LABEL = "rows fixed by XLA at "


def refusal(what: str, reason: str) -> ValueError:
    return ValueError(
        f"XLA cannot compile {what}: {reason}. Pass jit_compile=False to tf.function or "
        "model.compile, or move the call out of the compiled function."
    )


def check(kind: str, key: str, tensors: Sequence[Any], has_splits: bool) -> None:
    what = f"the {kind} {key!r}"
    if kind not in _KINDS:
        raise refusal(what, f"it takes only {', '.join(sorted(_KINDS))}")
    if has_splits:
        raise refusal(what, "with unequal splits, the rows received are known only when it runs")
    for tensor in tensors:
        if tensor.dtype == tf.string:
            raise refusal(what, "it has no strings")
        if not tensor.shape.is_fully_defined():
            raise refusal(what, f"shape {tensor.shape} is not fully known while tracing")
        if kind in WITH_OTHER_ROWS and tensor.shape.ndims == 0:
            raise refusal(what, "a scalar has no rows")


def of_results(
    kind: str, set_id: int, tensors: Sequence[Any], known: Optional[Sequence[Any]] = None
) -> List[Any]:
    """An allgather takes all ranks' rows to be equal, unless its results' shapes are ``known``."""
    shapes = [tensor.shape for tensor in tensors]
    if kind == "reducescatter":
        return [shape_with_rows(each, len(block(each[0], set_id))) for each in shapes]
    if kind != "allgather":
        return shapes
    if known and all(shape.is_fully_defined() for shape in known):
        return list(known)
    return [shape_with_rows(each, each[0] * size(set_id)) for each in shapes]


def shape_with_rows(shape: Any, rows: int) -> Any:
    return tf.TensorShape([rows, *shape[1:]])


def size(set_id: int) -> int:
    return len(_members(set_id))


def block(rows: int, set_id: int) -> range:
    """This rank's share of the rows, of which the first members take those left over."""
    members = _members(set_id)
    # The engine refuses the call of a rank outside the set, which may still trace it.
    place = members.index(job.rank()) if job.rank() in members else 0
    each, left_over = divmod(int(rows), len(members))
    first = place * each + min(place, left_over)
    return range(first, first + each + (place < left_over))


def _members(set_id: int) -> List[int]:
    job.current()
    return registry.ranks_of(set_id)


def with_rows_label(kind: str, labels: Sequence[str], results: Sequence[Any]) -> List[str]:
    """The engine lets these kinds' rows differ between ranks, so a label makes it compare them."""
    if kind not in ("allgather", "alltoall") or fixes_rows(labels):
        return list(labels)
    return [*labels, _ROWS_LABEL + ", ".join(str(shape[0]) for shape in results)]


def fixes_rows(labels: Sequence[Any]) -> bool:
    return any(tf.compat.as_str(label).startswith(_ROWS_LABEL) for label in labels)


def prepare(kind: str, key: str, arguments: Dict[str, Any], known: Optional[Sequence[Any]]) -> Any:
    """Checks and completes the arguments of an op that is traced for XLA. Returns its shapes."""
    tensors, set_id = arguments.get("tensors", []), arguments["process_set"]
    if kind == "alltoall" and not arguments["equal"]:
        splits = tf.get_static_value(arguments["splits"])
        rows = tensors[0].shape[0] if tensors[0].shape.ndims else None
        if splits is not None and rows is not None:
            arguments["equal"] = splits.tolist() == [rows / size(set_id)] * size(set_id)
    check(kind, key, tensors, has_splits=not arguments.get("equal", True))
    results = of_results(kind, set_id, tensors, known)
    arguments["labels"] = with_rows_label(kind, arguments["labels"], results)
    return results


def fixed(kind: str, outputs: Any, shapes: Any) -> Any:
    """The op's outputs with static shapes, which the collectives after it need."""
    if kind not in WITH_OTHER_ROWS:
        return outputs
    tensors = outputs if kind == "reducescatter" else outputs.outputs
    for i, shape in enumerate(shapes):
        tensors[i].set_shape(shape)
        # A caller outside XLA may reuse this trace, and would not check the shape otherwise.
        tensors[i] = tf.ensure_shape(tensors[i], shape)
    return outputs
