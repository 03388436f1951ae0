"""The sharded tables that are no Keras layers, although a Keras model may hold them."""

from hvd_tf._tensorflow import embedding
from hvd_tf._tensorflow.embedding import ShardedEmbedding as ShardedEmbedding
from hvd_tf._tensorflow.embedding_column import embedding_column as embedding_column


def _prepare_keras() -> None:
    """Keras would write one rank's part to a file as if it were the table."""
    from hvd_tf._keras import compat, table_callbacks  # importing Keras takes seconds

    for keras in filter(None, [compat.keras, compat.imported_tf_keras()]):
        table_callbacks.enable(compat.keras_of_class(keras.Model))


embedding.before_tables.append(_prepare_keras)
