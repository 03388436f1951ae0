"""``hvd.ShardedEmbedding``, and the making of any sharded table's variable."""

import contextlib
import numbers
import sys
from typing import Any, Callable, Iterator, List, Optional, Sequence

from hvd_tf._core import job
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import slices, tf, v1
from hvd_tf._tensorflow.session import estimator_tables, table_hooks
from hvd_tf._tensorflow.tables import checkpoints, initializers, lookup, parts
from hvd_tf._tensorflow.tables.blocks import Blocks

_COMBINERS = ("mean", "sum", "sqrtn")
# These prepare the layers above, whose models may hold a table. They may be called many times.
before_tables: List[Callable[[], None]] = []


def announce() -> None:
    for prepare in before_tables:
        prepare()


def plan(name: str, rows: Any, width: Any, dtype: Any) -> Optional[Blocks]:
    """As ``parts.plan``. The first sharded table makes TensorFlow's savers aware of them."""
    for what, value in ("rows", rows), ("width", width):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
            raise ValueError(f"{what} of {name!r} must be a positive integer, not {value!r}.")
    blocks = parts.plan(name, int(rows), int(width), dtype)
    if blocks:
        announce()
        checkpoints.enable()
        table_hooks.enable()
        if "tensorflow_estimator.python.estimator.estimator" in sys.modules:
            estimator_tables.enable()
    return blocks


def own_block(initializer: Any, blocks: Blocks) -> Callable[..., Any]:
    """An initializer for this rank's part, which ignores its arguments."""
    rows = blocks.of(job.rank())
    return lambda *args, **kwargs: initializers.block(initializer, blocks, rows)


def whole(initializer: Any, rows: int, width: int) -> Callable[..., Any]:
    """The same for a table that is not sharded."""
    return lambda shape, dtype, **_: initializers.whole(initializer, rows, width, dtype)


def scoped_variable(
    name: str, blocks: Blocks, initializer: Any, make: Callable[[str, Sequence[int], Any], Any]
) -> Any:
    """For a ``make`` that may call ``get_variable``. It takes a suffix, a shape and an initializer.

    ``name`` is the one that the whole variable would have in the variable scope.
    """
    graph, scope = parts.current_graph(), v1.get_variable_scope()
    whole_name = f"{scope.name}/{name}".lstrip("/")
    for part in parts.in_graph(graph).values() if graph and scope.reuse else []:
        is_alike = part.blocks[1:3] == blocks[1:3]
        if is_alike and slices.whole_name(part.variable) == whole_name:
            blocks = part.blocks
    with _unpartitioned(), parts.on_creation(lambda made: parts.add_table(blocks, made)):
        return make(
            parts.SUFFIX if graph else "", blocks.own_shape(), own_block(initializer, blocks)
        )


@contextlib.contextmanager
def _unpartitioned() -> Iterator[None]:
    """Canned Estimators set a partitioner, even with no parameter server."""
    with v1.variable_scope(v1.get_variable_scope(), auxiliary_name_scope=False) as scope:
        scope.set_partitioner(None)
        with tf.device("/cpu:0"):
            yield


class ShardedEmbedding(tf.Module):  # type: ignore[name-defined]
    """An embedding table of which each rank holds a block of rows. See docs/tables.md.

    Every rank must make each lookup. In a job of one rank, it is an ordinary variable.

    Args:
        rows: The number of ids.
        width: The length of a vector.
        initializer: One of TensorFlow or Keras, or an array of the whole table's shape. By
            default, uniform from -0.05 to 0.05.
        name: That of the table in a checkpoint. In a graph, it is in the current variable scope.
        dtype: float32 or float64.
        trainable: Whether optimizers update it.

    Raises:
        ValueError: A size is not a positive integer, or the job is elastic.

    Example::

        users = hvd.ShardedEmbedding(100_000_000, 64, name="users")
        vectors = users(user_ids)
    """

    def __init__(
        self,
        rows: int,
        width: int,
        initializer: Any = None,
        name: Optional[str] = None,
        dtype: Any = tf.float32,
        trainable: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(name, (str, type(None))):
            raise TypeError(f"name must be a string, not {name!r}.")
        if initializer is None:
            initializer = tf.random_uniform_initializer(-0.05, 0.05)
        initializer = initializer() if isinstance(initializer, type) else initializer
        is_in_graph, dtype = parts.current_graph() is not None, tf.as_dtype(dtype)
        if name is None and is_in_graph:
            with v1.variable_scope(None, "embedding", auxiliary_name_scope=False) as scope:
                name = scope.name.rpartition("/")[2]
        name = name or "embedding"

        def make(suffix: str, shape: Sequence[int], initial: Any) -> Any:
            options = dict(dtype=dtype, trainable=trainable)
            if is_in_graph:
                options.update(initializer=initial, use_resource=True)
                return v1.get_variable(name + suffix, shape, **options)
            return v1.Variable(
                lambda: initial(shape, dtype), name=name, use_resource=True, **options
            )

        scope_name = v1.get_variable_scope().name if is_in_graph else ""
        blocks = plan(f"{scope_name}/{name}".lstrip("/"), rows, width, dtype)
        self.rows, self.width = rows, width
        if blocks:
            self.variable = scoped_variable(name, blocks, initializer, make)
        else:
            with _unpartitioned():
                self.variable = make("", (rows, width), whole(initializer, rows, width))

    @property
    def own_rows(self) -> range:
        """The ids whose vectors this rank's ``variable`` holds."""
        part = parts.of(self.variable)
        return part.rows if part else range(self.rows)

    @compat.entry_point
    def __call__(self, ids: Any, combiner: Optional[str] = None, weights: Any = None) -> Any:
        """The vectors of the ids, along a new last dimension.

        Args:
            ids: Integers of any shape, which may be ragged or differ between the ranks. The
                vectors of a ``SparseTensor`` are combined along its last dimension, as by
                ``tf.nn.safe_embedding_lookup_sparse``.
            combiner: For a ``SparseTensor``: "mean", which is the default, "sum" or "sqrtn".
            weights: For a ``SparseTensor``: another, with a weight for each id.

        Raises:
            tf.errors.InvalidArgumentError: On every rank, if an id is out of range. It names it.
        """
        if not isinstance(ids, tf.SparseTensor):
            if combiner is not None or weights is not None:
                raise ValueError("A combiner and weights need the ids as a SparseTensor.")
            return look_up(self.variable, ids)
        if combiner not in (None, *_COMBINERS):
            raise ValueError(f"combiner must be one of {_COMBINERS}, not {combiner!r}.")
        part, table = parts.of(self.variable), self.variable
        if part:
            table, ids = lookup.as_small_table(part, ids, keeps_negative=False)
        else:
            ids = _without_negative(ids)
        return v1.nn.safe_embedding_lookup_sparse(table, ids, weights, combiner or "mean")


def _without_negative(ids: Any) -> Any:
    """TensorFlow would drop them, and a job of one rank must fail where a larger one does."""
    message = "An id of a ShardedEmbedding is negative."
    with tf.control_dependencies([v1.assert_non_negative(ids.values, message=message)]):
        return tf.SparseTensor(ids.indices, tf.identity(ids.values), ids.dense_shape)


def look_up(variable: Any, ids: Any) -> Any:
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(look_up(variable, ids.flat_values))
    return lookup.dense([variable], [ids])[0]


@compat.entry_point
def grouped_lookup(tables: Sequence[ShardedEmbedding], ids: Sequence[Any]) -> List[Any]:
    """Looks ids up in several tables by one exchange.

    Args:
        tables: ``ShardedEmbedding`` objects.
        ids: A dense tensor for each.

    Raises:
        ValueError: The lists differ in length.

    Example::

        user_vectors, item_vectors = hvd.grouped_lookup([users, items], [user_ids, item_ids])
    """
    if len(tables) != len(ids):
        raise ValueError(f"grouped_lookup got {len(tables)} tables, and ids for {len(ids)}.")
    return lookup.dense([table.variable for table in tables], ids)
