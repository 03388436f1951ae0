"""Data-parallel training on a Ray cluster, with Horovod's interface."""

from hvd_tf._ray.elastic_executor import ElasticRayExecutor as ElasticRayExecutor
from hvd_tf._ray.executor import RayExecutor as RayExecutor
from hvd_tf._ray.worker import BaseHorovodWorker as BaseHorovodWorker
from hvd_tf.ray import ray_logger as ray_logger
