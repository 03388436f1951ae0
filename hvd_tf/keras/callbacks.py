"""Callbacks for ``model.fit``."""

from hvd_tf._keras.callbacks import (
    BestModelCheckpoint as BestModelCheckpoint,
    BroadcastGlobalVariablesCallback as BroadcastGlobalVariablesCallback,
    CheckReplicasCallback as CheckReplicasCallback,
    MetricAverageCallback as MetricAverageCallback,
)
from hvd_tf._keras.evaluation import CombineMetricsCallback as CombineMetricsCallback
from hvd_tf._keras.schedules import (
    LearningRateScheduleCallback as LearningRateScheduleCallback,
    LearningRateWarmupCallback as LearningRateWarmupCallback,
)
