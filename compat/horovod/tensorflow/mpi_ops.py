from horovod.tensorflow import *
from hvd_tf._tensorflow.horovod_helpers import *
