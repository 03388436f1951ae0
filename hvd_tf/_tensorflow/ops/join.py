"""The op behind ``training/join.py``."""

from typing import Any

from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.ops import raw


def build() -> Any:
    with raw.after_earlier_collectives():
        return raw.run("join", "<join>", 0)


tf.no_gradient("HvdTfJoin")
