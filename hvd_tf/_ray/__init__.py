"""Starting a job on a Ray cluster. ``hvd_tf.ray`` lists the public names."""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ImportError("This part of hvd_tf needs Ray and MPICH: `pip install ray mpich`.")
