from hvd_tf.ray import ElasticRayExecutor
