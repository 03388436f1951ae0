"""The Keras interface. ``hvd_tf.keras`` lists the public names."""
