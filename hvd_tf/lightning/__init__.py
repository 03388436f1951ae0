"""Lightning on a Ray cluster: ``Trainer(strategy=HorovodRayStrategy(num_workers=4))``."""

from hvd_tf._lightning.strategy import (
    HorovodRayPlugin as HorovodRayPlugin,
    HorovodRayStrategy as HorovodRayStrategy,
)
from hvd_tf.lightning.tune import *
