"""Elastic training for PyTorch, reached as ``hvd.elastic``. See docs/elastic.md."""

from hvd_tf._core.elastic.run import run as run
from hvd_tf._torch.elastic.sampler import ElasticSampler as ElasticSampler
from hvd_tf._torch.elastic.state import (
    StateHandler as StateHandler,
    TorchState as TorchState,
    get_handler_registry as get_handler_registry,
    set_handler_registry as set_handler_registry,
)
