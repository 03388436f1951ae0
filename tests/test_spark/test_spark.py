"""`hvd_tf.spark.run`. Spark runs in a network namespace that has only loopback."""

import importlib
import os
import sys

import pytest
from harness.launch import ROOT, TESTS, Launch

from hvd_tf._spark import task

ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class OnSpark(Launch):
    def _command(self, folder):
        return [*ONLY_LOOPBACK, *self._program]


def test_jobs_on_two_executors(tmp_path):
    env = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, TESTS, ROOT / "compat"]))}
    env.update(UCX_TLS="sm,self", JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
    with OnSpark(1, [TESTS / "programs" / "spark_jobs.py", tmp_path], env) as job:
        assert job.wait(400) == 0 and "all is well" in job.output, job.output


def test_ranks_go_host_by_host_and_see_their_own_gpu_at_their_local_rank():
    by_task = [task.Place(*each) for each in [("b", ["3"]), ("a", ["0"]), ("b", ["1", "2"])]]
    order = task.rank_order(by_task)
    assert order == [0, 2, 1]
    seen = [task.rank_variables(rank, [by_task[each] for each in order]) for rank in range(3)]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in seen] == ["3,1", "3,1,2", "0"]
    assert [each["HOROVOD_LOCAL_RANK"] for each in seen] == ["0", "1", "0"]


def test_tasks_that_share_a_gpu_see_only_that():
    places = [task.Place("a", [gpu]) for gpu in "001"]
    seen = [task.rank_variables(rank, places)["CUDA_VISIBLE_DEVICES"] for rank in range(3)]
    assert seen == ["0", "0", "1"]


def test_what_is_left_out_says_so(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "compat"), *sys.path])
    for name in "keras", "torch", "lightning", "common.store":
        with pytest.raises(ImportError, match="does not support the Spark Estimators"):
            importlib.import_module(f"horovod.spark.{name}")
    with pytest.raises(NotImplementedError, match="elastic training on Spark"):
        importlib.import_module("horovod.spark").run_elastic(print)
