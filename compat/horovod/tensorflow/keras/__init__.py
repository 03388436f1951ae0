from hvd_tf.keras import *

# isort: split
import horovod.tensorflow.keras.callbacks
import horovod.tensorflow.keras.elastic
