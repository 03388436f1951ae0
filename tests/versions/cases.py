"""The cases, the column of the table that each counts for, and how a rank runs one.

A case is a function that every rank calls with one shared folder. If the release cannot have the
feature, the case checks the error that says so, and returns REFUSED. If a script has no way
to ask for the feature there, it returns ABSENT.
"""

import importlib
import time
import traceback
from pathlib import Path

import pytest

PASSED, REFUSED, ABSENT, FAILED = "passed", "refused", "absent", "FAILED"

# By the name of the module, and then of the function.
COLUMNS = {
    "tensorflow_cases.collectives": "Collectives",
    "tensorflow_cases.collectives_in_loops": "Collectives",
    "tensorflow_cases.session": "v1 session",
    "tensorflow_cases.estimator": "Estimator",
    "keras_cases.fit": "Keras `fit`",
    "tensorflow_cases.tape": "Own loop",
    "tensorflow_cases.accumulation": "Accumulation",
    "tensorflow_cases.accumulation_with_a_loss_scale": "Accumulation",
    "keras_cases.accumulation": "Accumulation",
    "tensorflow_cases.sharding": "Sharding",
    "keras_cases.sharding": "Sharding",
    "tensorflow_cases.low_rank": "`low_rank`",
    "keras_cases.low_rank": "`low_rank`",
    "tensorflow_cases.sync_every": "`sync_every`",
    "keras_cases.sync_every": "`sync_every`",
    "tensorflow_cases.tables": "Sharded tables",
    "keras_cases.tables": "Sharded tables",
    "tensorflow_cases.resuming": "Resuming",
    "tensorflow_cases.resuming_from_objects": "Resuming",
    "keras_cases.resuming": "Resuming",
    "tensorflow_cases.join": "`join`",
    "tensorflow_cases.export": "Export",
    "tensorflow_cases.jit_compile": "`jit_compile`",
    "tensorflow_cases.xla_experimental_compile": "`xla.compile`",
    "torch_cases.collectives": "Collectives",
    "torch_cases.loop": "Own loop",
    "torch_cases.accumulation": "Accumulation",
    "torch_cases.sharding": "Sharding",
    "torch_cases.low_rank": "`low_rank`",
    "torch_cases.sync_every": "`sync_every`",
    "torch_cases.resuming": "Resuming",
    "torch_cases.join": "`join`",
    "torch_cases.ddp_hook": "DDP hook",
    "torch_cases.ddp_backend": "DDP back end",
}


def of_release(release):
    if release.framework == "torch":
        modules = ("torch_cases.",)
    elif release.keras == "tensorflow.keras":
        modules = ("tensorflow_cases.", "keras_cases.")
    else:  # its TensorFlow has a row of its own
        modules = ("keras_cases.",)
    return [name for name in COLUMNS if name.startswith(modules)]


def run(name, tmp_path):
    """Leaves this rank's verdict in the folder. It raises only if the job cannot go on."""
    import hvd_tf as hvd

    module, function = name.split(".")
    files = [tmp_path / f"{rank}.verdict" for rank in range(hvd.size())]
    try:
        case = getattr(importlib.import_module(f"versions.{module}"), function)
        files[hvd.rank()].write_text(case(tmp_path) or PASSED)
    except (Exception, pytest.fail.Exception):
        files[hvd.rank()].write_text(traceback.format_exc())
        deadline = time.monotonic() + 20
        while not all(map(Path.exists, files)):
            if time.monotonic() > deadline:  # the other rank is waiting in a collective
                raise
            time.sleep(0.1)
