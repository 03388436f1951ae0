"""Data-parallel training on a Spark cluster, with Horovod's interface."""

from hvd_tf._spark.driver import run as run
