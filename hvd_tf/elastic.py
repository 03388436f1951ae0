"""Elastic training for TensorFlow, reached as ``hvd.elastic``. See docs/elastic.md."""

from hvd_tf._core.elastic.run import run as run
from hvd_tf._core.elastic.state import ObjectState as ObjectState
from hvd_tf._core.elastic.state import State as State
from hvd_tf._core.errors import HostsUpdatedInterrupt as HostsUpdatedInterrupt
from hvd_tf._keras.elastic_state import TensorFlowKerasState as TensorFlowKerasState
from hvd_tf._tensorflow.training.elastic_state import TensorFlowState as TensorFlowState
