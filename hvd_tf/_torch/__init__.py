"""The PyTorch interface. ``hvd_tf.torch`` lists the public names."""

import importlib.util

from hvd_tf._torch import moved_modules

if importlib.util.find_spec("torch") is None:
    raise ImportError("This part of hvd_tf needs PyTorch: `pip install torch`.")

moved_modules.register()
