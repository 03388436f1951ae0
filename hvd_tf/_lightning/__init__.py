"""Lightning and Tune, on Ray. ``hvd_tf.lightning`` lists the public names."""

import importlib.util

if importlib.util.find_spec("lightning") is None:
    raise ImportError("This part of hvd_tf needs Lightning: `pip install lightning`.")
