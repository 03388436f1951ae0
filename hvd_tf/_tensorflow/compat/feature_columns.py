"""The private parts of an embedding column."""

import contextlib
from typing import Any, Callable, Iterator, Sequence, Tuple

from tensorflow.python.feature_column.feature_column_v2 import EmbeddingColumn

from hvd_tf._tensorflow.compat import tf, v1

# Takes what follows the variable's usual name, its shape, and its initializer.
Make = Callable[[str, Sequence[int], Any], Any]
_WEIGHTS = "embedding_weights"


@contextlib.contextmanager
def _tracking_without(suffix: str, layer: Any) -> Iterator[None]:
    """A checkpoint of objects must have the table under the name that a plain column gives it."""
    usual = layer._track_trackable

    def track(trackable: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        return usual(trackable, name.replace(_WEIGHTS + suffix, _WEIGHTS), *args, **kwargs)

    vars(layer)["_track_trackable"] = track
    try:
        yield
    finally:
        del vars(layer)["_track_trackable"]


class Column(EmbeddingColumn):
    """One that makes its variable and finds its vectors in its own way."""

    suffix = ""  # which the variable's name may have

    def make_variable(self, rows: int, make: Make) -> Any:
        raise NotImplementedError

    def small_table(self, variable: Any, ids: Any) -> Tuple[Any, Any]:
        """A table and ids for TensorFlow to go on with."""
        raise NotImplementedError

    def create_state(self, state_manager: Any) -> None:
        def make(suffix: str, shape: Sequence[int], initializer: Any) -> Any:
            with _tracking_without(suffix, state_manager._layer):
                return state_manager.create_variable(
                    self, _WEIGHTS + suffix, shape, tf.float32, self.trainable, True, initializer
                )

        column = self.categorical_column
        self.make_variable(column.num_buckets if self._is_v2_column else column._num_buckets, make)

    def _get_dense_tensor_internal(self, sparse_tensors: Any, state_manager: Any) -> Any:
        try:
            variable = state_manager.get_variable(self, _WEIGHTS + self.suffix)
        except ValueError:
            variable = state_manager.get_variable(self, _WEIGHTS)
        return self._combined(sparse_tensors, variable)

    def _old_get_dense_tensor_internal(
        self, sparse_tensors: Any, weight_collections: Any, trainable: Any
    ) -> Any:
        collections = weight_collections and [*{*weight_collections, v1.GraphKeys.GLOBAL_VARIABLES}]

        def make(suffix: str, shape: Sequence[int], initializer: Any) -> Any:
            return v1.get_variable(
                _WEIGHTS + suffix,
                shape,
                tf.float32,
                initializer,
                trainable=self.trainable and trainable,
                collections=collections,
                use_resource=True,
            )

        variable = self.make_variable(self.categorical_column._num_buckets, make)
        return self._combined(sparse_tensors, variable)

    def _combined(self, sparse_tensors: Any, variable: Any) -> Any:
        table, ids = self.small_table(variable, sparse_tensors.id_tensor)
        plain = self._replace(ckpt_to_load_from=None, tensor_name_in_ckpt=None)
        return plain._get_dense_tensor_internal_helper(
            sparse_tensors._replace(id_tensor=ids), table
        )
