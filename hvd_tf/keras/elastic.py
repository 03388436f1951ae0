"""Elastic training for Keras, reached as ``hvd.elastic``. See docs/elastic.md."""

from hvd_tf._core.elastic.run import run as run
from hvd_tf._keras.elastic_callbacks import (
    CommitStateCallback as CommitStateCallback,
    UpdateBatchStateCallback as UpdateBatchStateCallback,
    UpdateEpochStateCallback as UpdateEpochStateCallback,
)
from hvd_tf._keras.elastic_state import (
    KerasState as KerasState,
    TensorFlowKerasState as TensorFlowKerasState,
)
