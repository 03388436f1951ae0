from hvd_tf.ray import BaseHorovodWorker, RayExecutor
