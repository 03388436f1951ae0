"""Starts jobs through mpirun: ``hvdrun`` and ``hvd_tf.run``."""
