"""Collectives in functions that XLA compiles.

A function is traced with the usual ops, so keys and gradients are those of any graph. Only the
definition that TensorFlow's runtime gets is rewritten: see ``functions.py``.
"""

from hvd_tf._tensorflow.ops import xla_library as library  # noqa: F401
from hvd_tf._tensorflow.ops import xla_shapes as shapes  # noqa: F401
