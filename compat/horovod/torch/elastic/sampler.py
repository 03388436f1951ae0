from hvd_tf.torch.elastic import ElasticSampler
