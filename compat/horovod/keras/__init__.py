from hvd_tf.keras import *  # isort: skip
from hvd_tf._keras.standalone import *

# isort: split
import horovod.keras.callbacks
import horovod.keras.elastic
