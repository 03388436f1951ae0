"""``hvd.embedding_column``."""

from typing import Any, Tuple

from hvd_tf._tensorflow import embedding
from hvd_tf._tensorflow.compat import estimator, feature_columns, tf
from hvd_tf._tensorflow.session import estimator_tables
from hvd_tf._tensorflow.tables import lookup, parts
from hvd_tf._tensorflow.tables.initializers import FromCheckpoint


def embedding_column(categorical_column: Any, dimension: int, *args: Any, **kwargs: Any) -> Any:
    """``tf.feature_column.embedding_column``, with a table that is sharded over the ranks.

    Args:
        categorical_column, dimension, *args, **kwargs: Those of TensorFlow's function.

    Example::

        users = hvd.embedding_column(tf.feature_column.categorical_column_with_identity("u", n), 64)
        estimator = tf.estimator.DNNClassifier([256], [users], optimizer=make, config=config)
    """
    if estimator.is_installed():
        estimator_tables.enable()
    if parts.may_be_sharded():  # Keras' `fit` takes its callbacks before it builds a model
        embedding.announce()
    plain = tf.feature_column.embedding_column(categorical_column, dimension, *args, **kwargs)
    return ShardedColumn(*plain)


class ShardedColumn(feature_columns.Column):
    suffix = parts.SUFFIX

    def make_variable(self, rows: int, make: feature_columns.Make) -> Any:
        blocks = embedding.plan(self.name, rows, self.dimension, tf.float32)
        initializer = self.initializer
        if self.ckpt_to_load_from is not None:
            initializer = FromCheckpoint(self.ckpt_to_load_from, self.tensor_name_in_ckpt)
        if blocks:
            return embedding.scoped_variable("embedding_weights", blocks, initializer, make)
        if not callable(initializer):
            initializer = embedding.whole(initializer, rows, self.dimension)
        return make("", (rows, self.dimension), initializer)

    def small_table(self, variable: Any, ids: Any) -> Tuple[Any, Any]:
        part = parts.of(variable)
        return lookup.as_small_table(part, ids, keeps_negative=True) if part else (variable, ids)
