from hvd_tf.torch import *
