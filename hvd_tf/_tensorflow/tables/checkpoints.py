"""Whole tables in the checkpoints of ``Saver`` and ``tf.train.Checkpoint``.

TensorFlow's own ops save and restore one row of each part, which gives the table its usual name and
checks its shape. The other rows follow in chunks, so that no rank holds more than its part.
"""

import functools
from typing import Any, Callable, Dict, Optional

import numpy as np

from hvd_tf._tensorflow.compat import slices, tf
from hvd_tf._tensorflow.tables import bundles, parts, restoring, saving
from hvd_tf._tensorflow.tables.parts import Part


@functools.lru_cache(maxsize=None)
def enable() -> None:
    slices.intercept(_Format())


class _Format(slices.Format):
    def is_part(self, variable: Any) -> bool:
        return parts.find(variable) is not None

    def refusal(self, variable: Any) -> Exception:
        return ValueError(
            f"This rank holds only a part of {parts.of(variable)}, which this kind of save cannot "
            "complete. Save a checkpoint with Saver, tf.train.Checkpoint or save_weights. To "
            "export the model, build it anew inside `with hvd.whole_tables():` and restore that."
        )

    def first_row(self, variable: Any) -> slices.Row:
        part = _part(variable)
        spec = part.blocks.slice_spec(part.rows[:1])
        return slices.Row(spec, part.blocks.dtype, lambda: tf.gather(part.variable, [0]))

    def restore(self, variable: Any, prefix: Any, name: str) -> Any:
        part = _part(variable)
        if part.graph is None:
            with tf.init_scope():
                if not part.variable.is_initialized():  # a slot that a tf.function has just made
                    part.variable.assign(tf.zeros(part.variable.shape, part.blocks.dtype))
                return restoring.load(part, bundles.source(prefix, name, part.blocks))
        values = bundles.restore_op(prefix, name, part.blocks, part.rows)
        with tf.control_dependencies([part.replaced(values)]):
            return part.record.assign(tf.stack([prefix, name]), read_value=False)

    def check_save(self, variable: Any) -> None:
        saving.check_open(_part(variable))

    def save(self, prefix: str, save_rest: Callable[[str], Dict[str, Any]]) -> None:
        with bundles.Draft(prefix) as draft:
            for name, variable in sorted(save_rest(draft.rest).items()):
                part = _part(variable)
                saving.read_whole(part, functools.partial(_add, draft, name, part))


def _add(draft: bundles.Draft, name: str, part: Part, rows: range, values: np.ndarray) -> None:
    if rows.start == part.rows.start:
        rows, values = rows[1:], values[1:]
    if rows:
        draft.add(name, part.blocks, rows, values)


def _part(variable: Any) -> Part:
    part: Optional[Part] = parts.of(variable)
    assert part is not None
    return part
