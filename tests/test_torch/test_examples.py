"""The examples train on real data."""

import re

from harness.launch import ROOT, TESTS, run


def test_training_and_resuming(tmp_path):
    program = [ROOT / "examples" / "torch_train.py", "--checkpoint", tmp_path / "model.pt"]
    assert "resuming" not in run(2, [*program, "--epochs", 2])
    output = run(2, program)
    assert "resuming after epoch 2" in output and "epoch 2:" not in output
    assert float(re.findall(r"epoch 20: .*test accuracy: ([\d.]+)", output)[0]) >= 0.95


def test_the_cuda_cases_of_gpu_check_on_the_cpu():
    assert run(2, [TESTS / "programs" / "gpu_torch.py", "cpu"]).count("every value is right") == 2
