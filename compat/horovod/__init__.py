"""Horovod's names, for hvd_tf."""

from horovod import common, runner
from hvd_tf import run

__version__ = "0.28.1"
