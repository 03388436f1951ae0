from hvd_tf._core.horovod_helpers import *
