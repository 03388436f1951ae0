"""Lightning and Tune, on Ray. ``hvd_tf.lightning`` lists the public names."""

import importlib.util

if not any(map(importlib.util.find_spec, ["lightning", "pytorch_lightning"])):
    raise ImportError("This part of hvd_tf needs Lightning: `pip install lightning`.")
