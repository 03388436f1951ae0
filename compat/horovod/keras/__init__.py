from hvd_tf.keras import *  # isort: skip
from hvd_tf._keras.optimizer import standalone_optimizer as DistributedOptimizer

# isort: split
import horovod.keras.callbacks
import horovod.keras.elastic
