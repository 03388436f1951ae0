"""Callbacks for ``model.fit``."""

from hvd_tf._keras.callbacks import (
    BestModelCheckpoint,
    BroadcastGlobalVariablesCallback,
    MetricAverageCallback,
)
from hvd_tf._keras.schedules import LearningRateScheduleCallback, LearningRateWarmupCallback
