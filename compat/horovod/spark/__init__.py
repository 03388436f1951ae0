from hvd_tf._core.unsupported import run_elastic_on_spark as run_elastic
from hvd_tf.spark import *
