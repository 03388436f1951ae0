from hvd_tf.lightning.tune import *
