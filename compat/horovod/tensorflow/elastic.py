from hvd_tf.elastic import *
