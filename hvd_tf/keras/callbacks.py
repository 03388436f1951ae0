"""Callbacks for ``model.fit``."""

from hvd_tf._keras.callbacks import (
    BestModelCheckpoint,
    BroadcastGlobalVariablesCallback,
    CheckReplicasCallback,
    MetricAverageCallback,
)
from hvd_tf._keras.schedules import LearningRateScheduleCallback, LearningRateWarmupCallback
