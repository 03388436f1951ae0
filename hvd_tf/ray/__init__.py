"""Data-parallel training on a Ray cluster, with Horovod's interface."""

from hvd_tf._core.unsupported import Elastic as ElasticRayExecutor
from hvd_tf._ray.executor import RayExecutor
from hvd_tf._ray.worker import BaseHorovodWorker
