from horovod.tensorflow import *
from hvd_tf._tensorflow.leftovers import *
