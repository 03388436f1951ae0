"""The examples train on real data."""

import re

from harness.launch import ROOT, run


def test_training_and_resuming(tmp_path):
    program = [ROOT / "examples" / "torch_train.py", "--checkpoint", tmp_path / "model.pt"]
    assert "resuming" not in run(2, [*program, "--epochs", 2])
    output = run(2, program)
    assert "resuming after epoch 2" in output and "epoch 2:" not in output
    assert float(re.findall(r"epoch 20: .*test accuracy: ([\d.]+)", output)[0]) >= 0.95
