from hvd_tf.ray.ray_logger import log
