from hvd_tf.keras.elastic import *
