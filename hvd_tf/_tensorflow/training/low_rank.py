"""``Compression.low_rank`` in TensorFlow's ops. ``_core/training/low_rank.py`` has the method."""

import functools
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from hvd_tf._core.training import low_rank
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.training import overflows
from hvd_tf._tensorflow.training.accumulation import after
from hvd_tf._tensorflow.training.scratch import Scratch, done, write


def _orthonormalize(factor: Any) -> Any:
    """In float64, so that processors which round differently still agree, as a rule."""
    return tf.cast(tf.linalg.qr(tf.cast(factor, tf.float64))[0], factor.dtype)


def _transposed_times(matrix: Any, factor: Any) -> Any:
    """On a CPU, transposing the large operand instead takes five to nine times as long."""
    return tf.transpose(tf.matmul(factor, matrix, transpose_a=True))


_ALGEBRA = low_rank.Algebra(
    tf.matmul, _transposed_times, functools.partial(tf.matmul, transpose_b=True), _orthonormalize
)


class _Memory(NamedTuple):
    source: Any  # which keeps its id from being used again
    error: Any  # without any loss scale
    guess: Any


class ErrorFeedback:
    """Reduces one tensor for each of some variables, and keeps what it has not sent."""

    def __init__(self, compression: low_rank.LowRank) -> None:
        self._compression = compression
        self.scratch = Scratch()
        self._memories: Dict[int, Optional[_Memory]] = {}

    def prepare(self, sources: Sequence[Any]) -> Dict[int, _Memory]:
        """The memories, by the places of those sources whose tensors are to be factorized."""
        found = enumerate(map(self._memory_of, sources))
        return {i: memory for i, memory in found if memory is not None}

    def _memory_of(self, source: Any) -> Optional[_Memory]:
        source = compat.backing(source)
        if id(source) not in self._memories:
            is_plain = source.shape.is_fully_defined() and source.dtype.is_floating
            shape = self._compression.matrix_shape(source.shape.as_list()) if is_plain else None
            if shape is None:
                return None
            dtype = tf.float64 if source.dtype.base_dtype == tf.float64 else tf.float32
            zeros = functools.partial(self.scratch.zeros, dtype=dtype, device=source.device)
            guess = zeros("guess", [shape[1], self._compression.rank])
            self._memories[id(source)] = _Memory(source, zeros("error", shape), guess)
        return self._memories[id(source)]

    def reduce(
        self,
        tensors: Sequence[Any],
        sources: Sequence[Any],
        allreduce: Callable[[List[Any], str], List[Any]],
        loss_scale: Any = None,
        others: Sequence[Any] = (),
    ) -> List[Any]:
        """``others`` are the step's gradients that have been reduced in another way.

        A loss scaler skips the whole step if any of it is not finite, so then no memory changes.
        """
        memories = self.prepare(sources)
        whole = [i for i in range(len(tensors)) if i not in memories]
        if not memories:
            return allreduce(list(tensors), "left factors")

        def scale_like(tensor: Any) -> Any:
            return tf.cast(loss_scale, tensor.dtype)

        with self.scratch.ready():
            matrices, guesses = [], []
            for i, (_, error, guess) in memories.items():
                matrix = tf.reshape(tf.cast(tensors[i], error.dtype), error.shape)
                matrix = matrix if loss_scale is None else matrix / scale_like(matrix)
                with after([matrix]):  # in a loop, the reads must follow the last iteration
                    matrices.append(matrix + error.read_value())
                    guesses.append(_usable(guess.read_value()))
        factors, reduced = low_rank.factorize(
            matrices, guesses, [tensors[i] for i in whole], allreduce, _ALGEBRA
        )

        def remember() -> Any:
            writes = []
            for memory, matrix, each in zip(memories.values(), matrices, factors):
                error = matrix - _ALGEBRA.times_transposed(each.basis, each.own)
                writes += [write(memory.error, error), write(memory.guess, each.reduced)]
            return done(writes)

        results = dict(zip(whole, reduced))
        checked = [*reduced, *others]
        for i, (basis, _, right) in zip(memories, factors):
            right = right if loss_scale is None else right * scale_like(right)
            product = _ALGEBRA.times_transposed(basis, right)
            results[i] = tf.cast(tf.reshape(product, sources[i].shape), tensors[i].dtype)
            # Only the cast to a narrower type can overflow where the factor does not.
            checked.append(right if tensors[i].dtype == right.dtype else results[i])
        with after([compat.cond(overflows.in_any(checked), lambda: done([]), remember)]):
            return [tf.identity(results[i]) for i in range(len(tensors))]


def _usable(guess: Any) -> Any:
    """Only the directions of its columns matter, and their lengths must not shrink step by step."""
    lengths = tf.reduce_max(tf.abs(guess), axis=0)
    first = tf.constant(low_rank.first_guess(*guess.shape.as_list()), guess.dtype)
    return v1.where_v2(lengths > 1e-30, guess / tf.maximum(lengths, 1e-30), first)
