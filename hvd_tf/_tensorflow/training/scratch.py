"""Variables of our own that start as zeros, which no checkpoint holds and no script initializes."""

from typing import Any, List

from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.ops import keys, xla_library
from hvd_tf._tensorflow.training import accumulation
from hvd_tf._tensorflow.training.accumulation import after


class Scratch:
    """In a v1 graph, all of its variables must be made before the first ``ready``.

    They are not local variables there, which scripts either never initialize, or initialize again
    to reset their metrics.
    """

    def __init__(self) -> None:
        self._variables: List[Any] = []
        self._marker = None if keys.v1_graph() is None else self.zeros("marker", [], tf.float32)
        accumulation.track(self)

    def variables(self) -> List[Any]:
        return self._variables

    def zeros(self, name: str, shape: Any, dtype: Any, device: str = "") -> Any:
        # XLA cannot compile a read of a variable that may be uninitialized.
        collections = [v1.GraphKeys.LOCAL_VARIABLES] if xla_library.is_compiling() else []
        with tf.init_scope(), tf.device(device or None):
            variable = compat.ResourceVariable(
                tf.zeros(shape, dtype), False, collections, name=f"hvd_tf_{name}"
            )
        self._variables.append(variable)
        return variable

    def cleared(self) -> Any:
        return done([write(each, tf.zeros(each.shape, each.dtype)) for each in self._variables])

    def ready(self) -> Any:
        """Control dependencies, after which the variables can be read."""
        if self._marker is None or xla_library.is_compiling():
            return after([])
        return after([compat.cond(self._marker.is_initialized(), lambda: done([]), self.cleared)])


def write(variable: Any, value: Any) -> Any:
    return variable.assign(value, read_value=False)


def done(actions: List[Any]) -> Any:
    """A tensor that follows the actions, as the result of a branch of a cond."""
    with after([each for each in actions if each is not None]):
        return tf.identity(True)
