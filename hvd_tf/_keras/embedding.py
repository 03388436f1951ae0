"""``hvd_tf.keras.ShardedEmbedding``."""

import functools
import inspect
from typing import Any, Optional

from hvd_tf._keras import compat, table_callbacks, table_files
from hvd_tf._keras.compat import keras, keras_of
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow import embedding
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.tables import parts

_REFUSED = ("embeddings_regularizer", "embeddings_constraint", "lora_rank", "sparse")


class _Sharded:
    """What the layer has in every Keras."""

    # Keras' own layer sets these.
    activity_regularizer: Any
    dtype: Any
    embeddings_initializer: Any
    input_dim: int
    name: str
    output_dim: int
    trainable: bool

    _embedding_class: Any

    def __new__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras puts a layer's class into its files, which must load without us."""
        chosen = _disguised(cls) if "_embedding_class" in vars(cls) else cls
        make = super().__new__
        return make(chosen) if make is object.__new__ else make(chosen, *args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        keras_of(self).check_backend()
        weights = kwargs.pop("weights", None)
        given = inspect.signature(self._embedding_class).bind_partial(*args, **kwargs).arguments
        for option in _REFUSED:
            if given.get(option):
                raise ValueError(f"ShardedEmbedding cannot take {option}={given[option]!r}.")
        super().__init__(*args, **kwargs)
        if parts.may_be_sharded():  # `fit` takes its callbacks before it builds a model
            table_callbacks.enable(keras_of(self))
        is_listed = isinstance(weights, (list, tuple)) and len(weights) == 1
        first_value = weights[0] if is_listed else weights
        # Ranks pair lookups by this name, and Keras' own numbers may differ between them.
        vars(self)["_hvd_tf_table"] = _Table(kwargs.get("name") or "embedding", first_value)

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        table, add = vars(self)["_hvd_tf_table"], super().add_weight  # type: ignore[misc]
        if kwargs.get("name") != "embeddings":
            return add(*args, **kwargs)
        initializer = self.embeddings_initializer if table.value is None else table.value
        shape, dtype, table.value = (self.input_dim, self.output_dim), self.dtype, None
        blocks = embedding.plan(table.name, *shape, dtype or "float32")
        if blocks is None:
            initial = initializer if callable(initializer) else embedding.whole(initializer, *shape)
            return add(*args, **{**kwargs, "initializer": initial})
        initial = embedding.own_block(initializer, blocks)
        with tf.device("/cpu:0"):
            if keras_of(self).is_3:
                kwargs.update(shape=blocks.own_shape(), initializer=initial, autocast=False)
                variable = add(*args, **kwargs)
                vars(self)["supports_jit"] = False
            else:  # its add_weight would give a pending restore's whole table to the variable
                variable = tf_compat.ResourceVariable(
                    initial, name="embeddings", dtype=blocks.dtype
                )
        table.part = parts.add_table(blocks, variable)
        table_callbacks.enable(keras_of(self))
        return variable

    def call(self, inputs: Any) -> Any:
        """No decorator: Keras would take its wrapper for one that wants a mask."""
        part = vars(self)["_hvd_tf_table"].part
        if part is None:
            return super().call(inputs)  # type: ignore[misc]
        return _look_up(part, inputs, getattr(self, "compute_dtype", None) or part.blocks.dtype)

    def save_own_variables(self, store: Any) -> None:
        part = vars(self)["_hvd_tf_table"].part
        if part is None:
            return super().save_own_variables(store)  # type: ignore[misc]
        table_files.save([part.holder], store, keras_of(self))

    def load_own_variables(self, store: Any) -> None:
        part = vars(self)["_hvd_tf_table"].part
        if part is None:
            return super().load_own_variables(store)  # type: ignore[misc]
        table_files.load([part.holder], store, keras_of(self))


@tf_compat.entry_point
def _look_up(part: parts.Part, inputs: Any, dtype: Any) -> Any:
    if part.variable is None:  # Keras 3 only wants the shape
        return tf.ones_like(inputs, dtype)[..., None] * tf.ones(part.blocks.width, dtype)
    ids = inputs if isinstance(inputs, tf.RaggedTensor) else tf.convert_to_tensor(inputs)
    ids = ids if ids.dtype.is_integer else tf.cast(ids, "int64")
    return tf.cast(embedding.look_up(part.holder, ids), dtype)


class _Table:
    """Kept apart from the layer, whose attributes Keras tracks."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value
        self.part: Optional[parts.Part] = None


@functools.lru_cache(maxsize=None)
def _disguised(public: Any) -> Any:
    base = public._embedding_class
    return type(public)(base.__name__, (public,), {"__module__": base.__module__})


class ShardedEmbedding(_Sharded, keras.layers.Embedding):  # type: ignore[name-defined]
    """Keras' ``Embedding``, of whose table each rank holds a block of rows. See docs/tables.md.

    It takes that layer's arguments. Every rank must call it equally often. In a saved model it is
    an ordinary ``Embedding``.

    Raises:
        ValueError: A regularizer or a constraint is set for the table, or the job is elastic.

    Example:
        >>> vectors = hvd.ShardedEmbedding(100_000_000, 64)(ids)
    """

    _embedding_class = keras.layers.Embedding

    @staticmethod
    def for_keras(keras: Any) -> Any:
        """This layer's class for the module of another Keras, such as ``tf_keras``."""
        if compat.keras_of_class(keras.Model).is_standalone:
            raise ValueError("The standalone Keras has no ShardedEmbedding. Use tf.keras.")
        return _class_for(keras.layers.Embedding)


@functools.lru_cache(maxsize=None)
def _class_for(base: Any) -> Any:
    if issubclass(ShardedEmbedding, base):
        return ShardedEmbedding
    members = {"__module__": __name__, "_embedding_class": base}
    return type(base)(ShardedEmbedding.__name__, (_Sharded, base), members)
