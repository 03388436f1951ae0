"""Reporting from Lightning to Ray Tune."""

from hvd_tf._lightning.tune import (
    TuneReportCallback as TuneReportCallback,
    TuneReportCheckpointCallback as TuneReportCheckpointCallback,
    get_tune_resources as get_tune_resources,
)

get_tune_ddp_resources = get_tune_resources
