from hvd_tf.keras.callbacks import *
