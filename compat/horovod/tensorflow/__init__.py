from hvd_tf import *
from hvd_tf._core.reductions import choose as handle_average_backwards_compatibility
from hvd_tf._tensorflow.horovod_helpers import *
