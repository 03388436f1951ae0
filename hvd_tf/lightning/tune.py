"""Reporting from Lightning to Ray Tune."""

from hvd_tf._lightning.tune import (
    TuneReportCallback,
    TuneReportCheckpointCallback,
    get_tune_resources,
)

get_tune_ddp_resources = get_tune_resources
