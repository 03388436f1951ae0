from hvd_tf import *
from hvd_tf._core.reductions import choose as handle_average_backwards_compatibility
from hvd_tf._tensorflow.horovod_helpers import *

# isort: split
from horovod.tensorflow import (
    compression,
    functions,
    gradient_aggregation,
    gradient_aggregation_eager,
    mpi_ops,
    sync_batch_norm,
    util,
)

import horovod.tensorflow.elastic  # isort: skip
