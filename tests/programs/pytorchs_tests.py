"""Runs PyTorch's own tests of a back end, all in one job. Arguments: back end, folder, pattern."""

import datetime
import importlib
import os
import re
import sys
import time
import traceback
import types
import unittest
from pathlib import Path

import torch
import torch.distributed as dist

import hvd_tf.torch as hvd

SECONDS = 10  # that the other ranks wait for one whose test has failed


class AlsoGloo(str):
    """For the tests that compare the name to choose their devices."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))


backend, folder, pattern = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
hvd.init()
torch.set_num_threads(1)
# The tests are chosen at import, by the back end's name. Ours must pass those that Gloo gets.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(hvd.size()), INIT_METHOD="file://")
suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
suite.BACKEND = AlsoGloo(backend)
os.environ["BACKEND"] = "mpi"  # any other runs the tests of subgroups only from eight ranks
# Its barrier polls files ten times a second, which would be most of the time.
suite.time = types.SimpleNamespace(**vars(time))
suite.time.sleep = lambda seconds: time.sleep(0.005 if seconds == 0.1 else seconds)


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    """PyTorch's class starts processes for each test. Here the ranks exist."""

    def _barrier(self, wait_for=None, timeout=None):
        super()._barrier(wait_for, SECONDS)


def run(name):
    """Returns "passed", "skipped" or a traceback."""
    own = folder / name
    for part in "barrier", "test_dir":
        (own / part).mkdir(parents=True, exist_ok=True)
    os.environ["TEMP_DIR"], suite.INIT_METHOD = str(own), f"file://{own}/second store"
    suite.Barrier.barrier_id = 0
    test = Tests(name)
    test.rank, test.file_name, method = hvd.rank(), str(own / "store"), getattr(Tests, name)
    reason = getattr(method, "__unittest_skip_why__", None)
    if reason is not None and not reason.startswith("Only MPI supports"):
        return "skipped"
    timeout = datetime.timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, SECONDS))
    dist.init_process_group(backend, test.init_method, timeout, hvd.size(), hvd.rank())
    torch.manual_seed(0)
    try:
        test._barrier()
        method(test)
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as exit:
        is_skip = exit.code in [each.exit_code for each in suite.TEST_SKIPS.values()]
        return "skipped" if is_skip else traceback.format_exc()
    except Exception:
        return traceback.format_exc()
    return "passed"


for name in unittest.defaultTestLoader.getTestCaseNames(Tests):
    if re.search(pattern, name):
        start = time.monotonic()
        outcomes = hvd.allgather_object(run(name), name=name)
        if dist.is_initialized():
            dist.destroy_process_group()
        errors = [each for each in outcomes if each not in ("passed", "skipped")]
        if hvd.rank() == 0:
            word = "failed" if errors else min(outcomes)
            lines = [f"\n{word}: {name} ({time.monotonic() - start:.1f} s)", *errors[:1]]
            print("\n".join(lines), flush=True)
