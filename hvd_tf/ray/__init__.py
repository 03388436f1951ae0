"""Data-parallel training on a Ray cluster, with Horovod's interface."""

from hvd_tf._core import unsupported as _unsupported
from hvd_tf._ray.executor import RayExecutor as RayExecutor
from hvd_tf._ray.worker import BaseHorovodWorker as BaseHorovodWorker

ElasticRayExecutor = _unsupported.Elastic
