"""The examples train on real data, and resume after a fault."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from harness.launch import ROOT, TESTS, Launch, run
from harness.legs import on_leg
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

EXAMPLES = ROOT / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
HAS_ESTIMATOR = importlib.util.find_spec("tensorflow_estimator") is not None


def accuracy(output):
    (found,) = re.findall(r"test accuracy: ([\d.]+)", output)
    return float(found)


@pytest.mark.parametrize("layout", [2, "2+1"])
@pytest.mark.legs("tf1.15", "latest")
def test_session(layout):
    output = run(layout, [EXAMPLES / "session.py"])
    assert accuracy(output) >= 0.95 and output.count("step 100 on") == 1


def test_keras():
    assert accuracy(run(2, [EXAMPLES / "keras_fit.py"])) >= 0.95


@pytest.mark.legs("tf1.15", "latest")
def test_without_mpirun():
    command = [sys.executable, EXAMPLES / "session.py"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    assert accuracy(output) >= 0.95 and "on 1 ranks" in output


@pytest.mark.skipif(
    not FASHION.exists() and not os.environ.get("CI"), reason="apt install dataset-fashion-mnist"
)
@pytest.mark.legs("latest")
def test_an_mnist_format_folder():
    assert accuracy(run(2, [EXAMPLES / "session.py", "--data", FASHION])) >= 0.8


def saved_step(folder):
    path = tf.train.latest_checkpoint(str(folder))
    # Not the number in its name: Supervisor's thread saves while training goes on.
    return int(tf.train.load_variable(path, "global_step")) if path else 0


@pytest.mark.parametrize(
    "example",
    [on_leg("supervisor", "latest"), on_leg("estimator", "tf1.15")][: 1 + HAS_ESTIMATOR],
)
def test_resuming_after_faults(example, tmp_path):
    program = [EXAMPLES / f"{example}.py", "--logdir", tmp_path, "--save-seconds", 0.5, "--steps"]
    if example == "estimator":
        program[1:1] = ["--epochs", 10**6]
    limits = {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "8"}
    resumed = {
        "supervisor": "starting from step {}\n",
        "estimator": "Restoring parameters from .*-{}\n",
    }
    step = 0
    for fault, rank in [(signal.SIGKILL, 0), (signal.SIGSTOP, 1), (signal.SIGINT, 1)]:
        with Launch(2, [*program, 10**7], limits) as job:
            deadline = time.monotonic() + 120
            while saved_step(tmp_path) <= step:
                assert time.monotonic() < deadline and job.process.poll() is None, job.output
                time.sleep(0.1)
            job.rank_process(rank).send_signal(fault)
            assert job.wait() != 0
            assert step == 0 or re.search(resumed[example].format(step), job.output), job.output
        step = saved_step(tmp_path)
    seldom = ["--save-seconds", 60] * (example == "estimator")  # it saves at its end anyway
    output = run(2, [*program, step + 1000, *seldom])
    assert re.search(resumed[example].format(step), output)
    assert accuracy(output) >= 0.95 and saved_step(tmp_path) == step + 1000


@pytest.mark.skipif(not HAS_ESTIMATOR, reason="2.15 was the last with Estimator")
@pytest.mark.legs("tf2.15")
def test_the_estimators_export_has_the_auc_that_it_printed(tmp_path):
    output = run(2, [EXAMPLES / "estimator.py", "--logdir", tmp_path, "--epochs", 4])
    assert saved_step(tmp_path) == 120  # rank 1's 958 examples, four times, in batches of 32
    images, labels = (each[::5] for each in load_digits(return_X_y=True))
    (export,) = (tmp_path / "export" / "latest").iterdir()
    assert b"HvdTf" not in (export / "saved_model.pb").read_bytes()
    with tf.Graph().as_default(), tf.compat.v1.Session() as s:
        loaded = tf.compat.v1.saved_model.load(s, ["serve"], str(export))
        signature = loaded.signature_def["serving_default"]
        feed = {signature.inputs["input"].name: images / 16}
        probabilities = s.run(signature.outputs["probabilities"].name, feed)
    assert accuracy(output) == round(np.mean(probabilities.argmax(1) == labels), 4) >= 0.9
    # tf.metrics.auc has 200 thresholds, so it sees only which of 199 bins a score is in.
    auc = roc_auc_score(np.eye(10)[labels].ravel(), np.ceil(199 * probabilities).ravel())
    assert float(re.search(r"test AUC: ([\d.]+)", output)[1]) == pytest.approx(auc, abs=1e-5)


@pytest.mark.parametrize("layout", [1, 3])
def test_graphs_saved_at_two_ranks_resume(layout):
    assert run(layout, [TESTS / "programs" / "saved_graph.py", "resume"]).count("resumed") == layout


SERVE_CLICKS = """
import sys, numpy as np, tensorflow.compat.v1 as tf
with tf.Graph().as_default(), tf.Session() as session:
    (signature,) = tf.saved_model.load(session, ["serve"], sys.argv[1]).signature_def.values()
    ids = (np.random.RandomState(0).zipf(1.5, (10_000, 2)) - 1) % 200_000
    click = session.run(signature.outputs["click"].name, {signature.inputs["ids"].name: ids})
assert "hvd_tf" not in sys.modules
print(f"test accuracy: {np.mean((click > 0.5) == (ids.sum(axis=1) % 2 == 0)):.4f}")
"""


@pytest.mark.legs("tf1.15")
def test_sharded_tables_resume_at_another_size_and_export(tmp_path):
    command = [EXAMPLES / "sharded_tables.py", "--logdir", tmp_path, "--steps"]
    early, output = accuracy(run(2, [*command, 100])), run(3, [*command, 300])
    assert "steps 100 to 300 on 3 ranks" in output and accuracy(output) > max(early, 0.85)
    serve = [sys.executable, "-c", SERVE_CLICKS, tmp_path / "export"]
    served = subprocess.run(serve, capture_output=True, text=True, timeout=120, check=True).stdout
    assert accuracy(served) == pytest.approx(accuracy(output), abs=2e-4)
