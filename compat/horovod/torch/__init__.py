from hvd_tf.torch import *  # isort: skip
from horovod.torch import compression, functions, mpi_ops, optimizer, sync_batch_norm

import horovod.torch.elastic  # isort: skip
