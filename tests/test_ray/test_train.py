"""Ray Train's TorchTrainer, with the back end only named."""

import tempfile

import pytest
import ray.train
import torch
from harness import cluster
from ray.train.torch import TorchConfig, TorchTrainer


def train(config):
    assert torch.distributed.get_backend() == config["backend"]
    model, first = torch.nn.Linear(1, 1, bias=False), 0
    torch.nn.init.zeros_(model.weight)
    if ray.train.get_checkpoint():
        with ray.train.get_checkpoint().as_directory() as folder:
            state, first = torch.load(f"{folder}/state.pt")
        model.load_state_dict(state)
    wrapped = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(first, config["steps"]):
        optimizer.zero_grad()
        (wrapped(torch.tensor([1.0 + torch.distributed.get_rank()])) - step).square().backward()
        optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        torch.save((model.state_dict(), config["steps"]), f"{folder}/state.pt")
        checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({"weight": model.weight.item(), "first": first}, checkpoint)


def test_a_resumed_run_matches_gloo(tmp_path, monkeypatch):
    def fit(backend, steps):
        return TorchTrainer(
            train,
            train_loop_config=dict(backend=backend, steps=steps),
            torch_config=TorchConfig(backend=backend),
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(name=backend, storage_path=str(tmp_path)),
        ).fit()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with cluster.running(dict(num_cpus=3)) as (address, _):
        cluster.connect(address)
        fit("hvd_tf", 2)
        ours, gloo = fit("hvd_tf", 4).metrics, fit("gloo", 4).metrics
    assert ours["first"] == 2 and ours["weight"] == pytest.approx(gloo["weight"]) != 0
