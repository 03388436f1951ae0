from hvd_tf.keras import *
