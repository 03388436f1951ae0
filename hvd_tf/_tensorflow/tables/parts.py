"""The variables that hold one rank's block of a table, or of one of its slots."""

import collections
import contextlib
import threading
import weakref
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from hvd_tf._core import job
from hvd_tf._core.restarts import handover
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import runs, slices, tf, v1
from hvd_tf._tensorflow.tables.blocks import Blocks

SUFFIX = "/part_0"  # by which init_from_checkpoint knows a partitioned variable
_MARK = "_hvd_tf_part"

# The table's name and its place among those of that name, and then the same of the slot.
Key = Tuple[str, int, str, int]


class Source(NamedTuple):
    """A checkpoint that a part has been restored from."""

    path: str
    digest: str  # the same for copies of it
    read: Optional[Callable[[Sequence[range]], Iterator[np.ndarray]]]  # None if it is gone


class _Home:
    """The tables of one v1 graph, or of the eager program."""

    def __init__(self) -> None:
        self.parts: weakref.WeakValueDictionary[Key, Part] = weakref.WeakValueDictionary()
        self.counts: collections.Counter[Any] = collections.Counter()

    def count(self, what: Any) -> int:
        self.counts[what] += 1
        return self.counts[what] - 1


_OF_EAGER_PROGRAM = _Home()
_building = threading.local()


def _home(graph: Any) -> _Home:
    if graph is None:
        return _OF_EAGER_PROGRAM
    return runs.attachments(graph).setdefault(_Home, _Home())


class Part:
    """A ``session`` is None for an eager variable. Rows are numbered as in the whole table."""

    def __init__(self, variable: Any, blocks: Blocks, key: Key, graph: Any) -> None:
        self.holder = variable  # which may be Keras 3's
        self.blocks, self.key, self.graph = blocks, key, graph
        self.rank = job.rank()
        self.rows = blocks.of(self.rank)
        self.source: Optional[Source] = None  # in a graph, ``record`` says it
        self.is_newly_restored = False  # eagerly, and the other ranks have not heard of it
        self.is_trained = False
        self.attachments: Dict[Any, Any] = {}
        if tuple(tf.TensorShape(variable.shape).as_list()) != blocks.own_shape():
            raise ValueError(
                f"{self} has {len(self.rows)} rows of {blocks.width} here, but its variable has "
                f"shape {variable.shape}. It needs an optimizer that updates each element on its "
                "own, and that is wrapped before a checkpoint is restored."
            )
        if graph is not None:
            self._build_ops()
        _home(graph).parts[key] = self
        for each in variable, self.variable:
            _mark(each, self)

    @property
    def variable(self) -> Any:
        """TensorFlow's. Keras 3 has none while it builds a model symbolically."""
        return compat.backing(self.holder)

    def _build_ops(self) -> None:
        """Now, since the graph may be finalized when they are needed."""
        with tf.init_scope(), v1.name_scope("hvd_tf_part"), compat.colocate_with(self.variable):
            slices.initialize_without_constant(self.variable)
            self._rows = v1.placeholder(tf.int64, [None])
            self._values = v1.placeholder(self.blocks.dtype, [None, self.blocks.width])
            self._read = tf.gather(self.variable, self._rows)
            self._write = self._scatter(self._rows, self._values)
            # The checkpoint's prefix, and the name in it.
            self.record = compat.ResourceVariable(["", ""], False, [], name="restored_from")
            self.has_record = self.record.is_initialized()

    def _scatter(self, rows: Any, values: Any) -> Any:
        handle = self.variable.handle
        return tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=rows, updates=values)

    def replaced(self, values: Any) -> Any:
        """Builds an assignment, in place if it can be, since malloc may keep the old memory."""
        rows = tf.range(len(self.rows), dtype=tf.int64)
        return compat.cond(
            self.variable.is_initialized(),
            lambda: tf.group(self._scatter(rows, values)),
            lambda: tf.group(self.variable.assign(values, read_value=False)),
        )

    def _places(self, rows: range) -> np.ndarray:
        return np.arange(rows.start, rows.stop, dtype=np.int64) - self.rows.start

    def read(self, rows: range, session: Any) -> np.ndarray:
        """By a gather, since a read of the variable would copy all of it."""
        if self.graph is None:
            with tf.init_scope():
                return tf.gather(self.variable, self._places(rows)).numpy()
        return session.run(self._read, {self._rows: self._places(rows)})

    def write(self, rows: range, values: np.ndarray, session: Any) -> None:
        if self.graph is None:
            with tf.init_scope():
                self._scatter(self._places(rows), tf.cast(values, self.blocks.dtype))
        else:
            session.run(self._write, {self._rows: self._places(rows), self._values: values})

    def __str__(self) -> str:
        return describe(self.key)


def describe(key: Key) -> str:
    table, _, slot, _ = key
    return f"the slot {slot!r} of " * bool(slot) + f"ShardedEmbedding {table!r}"


def title(tables: Sequence[Part]) -> str:
    """What one exchange of these tables is called. Stored graphs hold it in their keys."""
    return str(tables[0].blocks) + f" and {len(tables) - 1} more" * (len(tables) > 1)


def _mark(variable: Any, part: Part) -> None:
    if variable is not None and _MARK not in vars(variable):
        vars(variable)[_MARK] = part
        slices.take_over_saving(variable)


def of(variable: Any) -> Optional[Part]:
    """None for anything but a part."""
    part = getattr(variable, _MARK, None) or getattr(compat.backing(variable), _MARK, None)
    if part:
        _mark(part.variable, part)
    return part


def find(variable: Any) -> Optional[Part]:
    """As ``of``, and also for a slot that no optimizer has made, such as a moving average."""
    name = slices.whole_name(variable)
    if name is None or of(variable):
        return of(variable)
    for part in in_graph(compat.graph_of(variable)).values():
        prefix = f"{slices.whole_name(part.variable)}/"
        if not part.key[2] and name.startswith(prefix) and variable.shape == part.variable.shape:
            return add_slot(part, name[len(prefix) :], variable)
    return None


def in_graph(graph: Any) -> Dict[Key, Part]:
    """``graph`` is None for the eager program."""
    return dict(_home(graph).parts)


@contextlib.contextmanager
def whole_tables() -> Iterator[None]:
    """Makes the tables that are built in this block ordinary ones, for use on one rank.

    They hold none of our ops, and read the checkpoints of sharded ones.

    Example::

        with hvd.whole_tables():
            model = build_model()
        model.load_weights(checkpoint)
        model.export("served")
    """
    before, _building.whole = getattr(_building, "whole", False), True
    try:
        yield
    finally:
        _building.whole = before


def may_be_sharded() -> bool:
    """For a table that is declared now, and made later."""
    return not job.is_initialized() or job.size() > 1


def plan(name: str, rows: int, width: int, dtype: Any) -> Optional[Blocks]:
    """The blocks of the next table, or None if it is to be an ordinary one."""
    if getattr(_building, "whole", False):
        return None
    if job.current().is_elastic and not handover.is_on():
        raise ValueError(
            f"ShardedEmbedding {name!r} cannot be part of an elastic job, since a lost worker "
            "takes its rows with it. Use hvdrun --max-restarts, and resume from a checkpoint."
        )
    if not 1 < job.size() <= rows:
        return None
    dtype = tf.as_dtype(dtype)
    if dtype not in (tf.float32, tf.float64):
        raise ValueError(f"ShardedEmbedding {name!r} must be float32 or float64, not {dtype.name}.")
    return Blocks(name, rows, width, dtype, job.size(), _home(current_graph()).counts["tables"])


def current_graph() -> Any:
    """The graph that a new variable would be in, or None."""
    with tf.init_scope():
        return None if tf.executing_eagerly() else v1.get_default_graph()


def add_table(blocks: Blocks, variable: Any) -> Part:
    graph = current_graph()
    home = _home(graph)
    home.count("tables")
    part = Part(variable, blocks, (blocks.name, home.count(("name", blocks.name)), "", 0), graph)
    if graph is not None:
        name = compat.variable_path(part.variable)
        _name_whole(part, name[: -len(SUFFIX)] if name.endswith(SUFFIX) else name)
    handover.rule_out(f"each rank holds its own part of {blocks}")
    return part


def add_slot(table: Part, kind: str, variable: Any) -> Part:
    part = of(variable)
    if part:
        return part
    key = (*table.key[:2], kind, _home(table.graph).count((table.key, kind)))
    part = Part(variable, table.blocks, key, table.graph)
    if table.graph is not None and slices.whole_name(variable) is None:
        own, whole = compat.variable_path(table.variable), slices.whole_name(table.variable)
        _name_whole(part, compat.variable_path(variable).replace(own, str(whole)))
    return part


def replace_slot(old: Part, copy: Any) -> None:
    """Gives a slot's key, and the record of its restore, to a copy of its variable.

    Perhaps only the root has the old slot, so its new key shifts none of the usual ones.
    """
    home, key = _home(old.graph), old.key
    old.key = (*key[:3], -1 - home.count(("replaced", key[:3])))
    home.parts[old.key] = old
    new = Part(copy, old.blocks, key, old.graph)
    new.source, old.source = old.source, None
    if old.graph is not None:
        _name_whole(new, str(slices.whole_name(old.variable)))
        new.record, old.record = old.record, new.record
        new.has_record, old.has_record = old.has_record, new.has_record


def _name_whole(part: Part, name: str) -> None:
    whole = [part.blocks.rows, part.blocks.width]
    slices.declare(part.variable, name, whole, part.rows.start)


def on_creation(add: Callable[[Any], Any]) -> Any:
    """Reports the variables that are made in this block, before a pending restore reaches them."""

    def create(make: Any, **options: Any) -> Any:
        variable = make(**options)
        add(variable)
        return variable

    return tf.variable_creator_scope(create)


def among(variables: Sequence[Any]) -> List[Part]:
    return list(filter(None, map(of, variables)))
