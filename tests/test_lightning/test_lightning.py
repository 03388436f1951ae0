"""Lightning and Tune on a local Ray. The numbers are those of ray_lightning's own scenarios."""

import copy
import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import ray
import torch
import torchmetrics
from harness import cluster
from harness.launch import ROOT, TESTS
from lightning.pytorch.callbacks import LambdaCallback
from ray import tune
from torch.utils.data import DataLoader

import hvd_tf.torch as hvd
from hvd_tf.lightning import (
    HorovodRayPlugin,
    HorovodRayStrategy,
    TuneReportCallback,
    TuneReportCheckpointCallback,
    get_tune_resources,
)

sys.path.append(str(ROOT / "examples"))
import lightning_tune  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
one_slot_and_two = pytest.mark.parametrize("slots", [1, 2])


@pytest.fixture(scope="module")
def addresses():
    with cluster.running(dict(num_cpus=4, num_gpus=2)) as both:
        cluster.connect(both[0])
        yield both


@pytest.fixture(autouse=True)
def seeded(addresses):
    lightning.seed_everything(0, verbose=False)
    yield
    if ray.util.client.ray.is_connected():
        cluster.connect(addresses[0])
    cluster.assert_nothing_is_left()


class Small(lightning.LightningModule):
    def __init__(self, rate=0.1, batch=2):
        super().__init__()
        self.rate, self.batch = rate, batch
        self.layer = torch.nn.Linear(32, 2)
        self.data = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
        self.seen = torchmetrics.SumMetric()

    def training_step(self, batch):
        return (self.layer(batch) - 1).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def test_step(self, batch):
        self.validation_step(batch)
        self.seen.update(len(batch))
        self.log("seen", self.seen)

    def predict_step(self, batch):
        return self.layer(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def val_dataloader(self):
        return DataLoader(self.data, self.batch)

    train_dataloader = test_dataloader = val_dataloader


def trainer_for(folder, strategy, **options):
    limits = dict(max_epochs=1, limit_train_batches=10, limit_val_batches=10)
    return lightning.Trainer(
        default_root_dir=folder, strategy=strategy, **{**QUIET, **limits, **options}
    )


def fit_small(trainer):
    def sums():
        return torch.stack([weight.detach().abs().sum() for weight in model.parameters()])

    model = Small()
    before = sums()
    trainer.fit(model)
    assert trainer.state.finished and (sums() - before).norm() > 0.1
    return model


@one_slot_and_two
def test_1_through_ray_client(addresses, tmp_path, slots):
    cluster.connect(addresses[1])
    assert ray.util.client.ray.is_connected()
    fit_small(trainer_for(tmp_path, HorovodRayPlugin(num_slots=slots)))


@one_slot_and_two
def test_2_on_logical_gpus(tmp_path, slots, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "WARN")  # after Ray has started

    def note(trainer, _):
        assert os.environ["NCCL_DEBUG"] == "WARN"
        own, visible = ray.get_gpu_ids(), os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert len(visible) == slots and [visible[trainer.local_rank]] == list(map(str, own))
        (tmp_path / f"gpu{own[0]}").touch()

    strategy = HorovodRayPlugin(num_slots=slots, use_gpu=True)
    fit_small(trainer_for(tmp_path, strategy, callbacks=[LambdaCallback(on_train_start=note)]))
    assert len(list(tmp_path.glob("gpu*"))) == slots


def own_disk(trainer, *_, **__):
    """Hides the driver's folder from this worker."""
    libc, new_mounts, all_private = ctypes.CDLL(None), 0x20000, 0x44000
    assert libc.unshare(new_mounts) == libc.mount(b"none", b"/", None, all_private, None) == 0
    assert libc.mount(b"tmpfs", trainer.default_root_dir.encode(), b"tmpfs", 0, None) == 0


def apart():
    return [LambdaCallback(setup=own_disk)] if os.geteuid() == 0 else []


@one_slot_and_two
def test_3_the_best_checkpoint_comes_back(tmp_path, slots):
    trainer = trainer_for(tmp_path, HorovodRayPlugin(num_slots=slots), callbacks=apart())
    model = fit_small(trainer)
    loaded = Small.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


class Data(lightning.LightningDataModule):
    def prepare_data(self):
        assert self.trainer.strategy._is_worker

    def train_dataloader(self):
        return DataLoader(lightning_tune.examples(held_out=False), 32, num_workers=1)


@one_slot_and_two
@pytest.mark.parametrize("client", [False, True], ids=["4", "5"])
def test_a_classifier_learns(addresses, tmp_path, slots, client):
    if client:
        cluster.connect(addresses[1])
    assert ray.util.client.ray.is_connected() == client
    limits = dict(limit_train_batches=20, limit_val_batches=0)
    trainer = trainer_for(tmp_path, HorovodRayPlugin(num_slots=slots), **limits)
    trainer.fit(lightning_tune.Digits(), datamodule=Data())
    images, labels = lightning_tune.examples(held_out=True).tensors
    assert (trainer.lightning_module.layers(images).argmax(1) == labels).float().mean() >= 0.5


def tuned(folder, callback, epochs, **options):
    def trial(config):
        options = dict(callbacks=[callback], enable_checkpointing=False, **config)
        trainer_for(folder, HorovodRayPlugin(num_slots=2), **options).fit(Small())

    return tune.run(
        trial,
        config={"max_epochs": epochs},
        resources_per_trial=get_tune_resources(num_workers=2),
        storage_path=str(folder),
        verbose=0,
        **options,
    )


def test_6_one_report_an_epoch(tmp_path):
    callback = TuneReportCallback({"loss": "val_loss"})
    results = tuned(tmp_path, callback, tune.choice([1, 2, 3]), num_samples=2).results.values()
    assert len(results) == 2
    for result in results:
        assert result["training_iteration"] == result["config"]["max_epochs"]
        assert type(result["loss"]) is float


def test_7_the_best_trials_checkpoint(tmp_path):
    analysis = tuned(tmp_path, TuneReportCheckpointCallback(), 2, metric="val_loss", mode="min")
    saved = torch.load(Path(analysis.best_checkpoint.path, "checkpoint"), weights_only=False)
    assert saved["global_step"] in (10, 20) and saved["optimizer_states"]


def test_8_the_examples_function_alone():
    assert lightning_tune.train({"rate": 0.003}).callback_metrics["accuracy"] > 0.9


def test_the_example(addresses, tmp_path):
    command = [sys.executable, lightning_tune.__file__, "--trials=1", f"--results={tmp_path}"]
    env = {**os.environ, "RAY_ADDRESS": addresses[0]}
    output = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert output.returncode == 0, output.stderr
    assert float(re.findall(r"test accuracy: ([\d.]+)", output.stdout)[0]) > 0.9


@pytest.mark.parametrize("how", ["through Ray Client", "under Tune"])
def test_a_script_for_ray_lightning_runs_unchanged(addresses, tmp_path, how):
    arguments = [addresses[0], "tune"] if how == "under Tune" else [addresses[1]]
    command = [sys.executable, TESTS / "programs" / "ray_lightning_script.py", tmp_path, *arguments]
    output = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert "all is well" in output.stdout, output.stderr[-6000:]


def test_a_plugin_follows_its_trainers_package(tmp_path):
    import pytorch_lightning

    from hvd_tf._lightning.as_plugin import HorovodRayPlugin as OldPlugin

    for package in (pytorch_lightning, lightning.pytorch):
        plugin, callback = OldPlugin(num_slots=2), TuneReportCallback()
        trainer = package.Trainer(plugins=plugin, callbacks=[callback], **QUIET)
        assert trainer.strategy is plugin and isinstance(plugin, package.strategies.Strategy)
        assert isinstance(copy.deepcopy(callback), package.Callback) and trainer.world_size == 2
    with pytest.raises(ValueError, match="one strategy.*'ddp'"):
        lightning.Trainer(plugins=[OldPlugin()], strategy="ddp")


def test_every_entry_point_matches_one_process(tmp_path):
    """Two workers take the steps of one process with twice the batch and twice the rate."""
    model = Small(0.1, 2)
    twin = copy.deepcopy(model)
    twin.rate, twin.batch = 0.2, 4
    # Sixteen batches leave one over for the last step.
    options = dict(max_epochs=2, accumulate_grad_batches=3, gradient_clip_val=0.5)
    options.update(limit_train_batches=None, limit_val_batches=None)
    ours = trainer_for(tmp_path / "ours", HorovodRayStrategy(2), callbacks=apart(), **options)
    (tmp_path / "ours").mkdir()
    alone = trainer_for(tmp_path / "alone", "auto", **options)
    ours.fit(model)
    alone.fit(twin, Shuffled(twin.data))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(ours.callback_metrics, alone.callback_metrics)

    (result,) = ours.test(ckpt_path="best", verbose=False)
    assert result == pytest.approx(alone.test(twin, verbose=False)[0]) and result["seen"] == 64
    assert ours.validate(model, verbose=False)[0]["val_loss"] == pytest.approx(result["val_loss"])
    predicted = ours.predict(model, DataLoader(model.data[:61], 4))
    torch.testing.assert_close(torch.cat(predicted), twin.layer(twin.data[:61]))


class Shuffled:
    """Batches of four in the order that DistributedSampler deals out."""

    def __init__(self, data):
        self.data, self.sampler = data, torch.utils.data.DistributedSampler(data, 1, 0)

    def __len__(self):
        return 16

    def __iter__(self):
        return iter(self.data[list(self.sampler)].split(4))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class OnStreams(Small):
    """Rank 0 has two batches and rank 1 has four. Alone, it takes the steps that they should."""

    def __init__(self, rate):
        super().__init__(rate)
        self.head, self.unwanted = torch.nn.Linear(2, 1), torch.nn.Linear(1, 1)

    def setup(self, stage):
        torch.manual_seed(1)
        self.head, self.scale = torch.nn.Linear(2, 3), torch.nn.Parameter(torch.ones(()))
        self.tied = torch.nn.Linear(32, 2, bias=False)
        self.tied.weight = self.layer.weight
        self.register_buffer("steps", torch.zeros(()))
        del self.unwanted

    def loss(self, batch):
        return (self.scale * self.head(self.layer(batch) + self.tied(batch)) - 1).square().mean()

    def training_step(self, batch, index):
        self.steps += 1
        loss = self.loss(batch)
        self.log("one", 1.0, sync_dist=True)
        assert self.trainer.callback_metrics["one"] == 1
        return loss / 2 if self.trainer.world_size == 1 and index >= 2 else loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.rate, momentum=0.9)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self):
        short, long = self.data[:4], self.data[4:12]
        if self.trainer.world_size == 2:
            return DataLoader(Stream([short, long][self.global_rank]), batch_size=2)
        both = map(torch.cat, zip(short.split(2), long.split(2)))
        return DataLoader(Stream([*both, *long[4:].split(2)]), batch_size=None)

    def val_dataloader(self):
        return DataLoader(Stream(self.data[:4]), batch_size=2)


def test_uneven_streams_layers_from_setup_and_a_checkpoint_after_fit(tmp_path):
    model = OnStreams(0.01)
    twin = copy.deepcopy(model)
    twin.rate = 0.02
    options = dict(max_epochs=2, limit_train_batches=None)
    ours = trainer_for(tmp_path / "ours", HorovodRayStrategy(2), **options)
    alone = trainer_for(tmp_path / "alone", "auto", **options)
    ours.fit(model)
    alone.fit(twin)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(ours.callback_metrics, alone.callback_metrics)
    assert model.tied.weight is model.layer.weight

    for weights_only in (False, True):
        ours.save_checkpoint(tmp_path / f"ours {weights_only}", weights_only)
        alone.save_checkpoint(tmp_path / f"alone {weights_only}", weights_only)
    for paths in [
        [trainer.checkpoint_callback.best_model_path for trainer in (ours, alone)],
        [tmp_path / "ours False", tmp_path / "alone False"],
        [tmp_path / "ours True", tmp_path / "alone True"],
    ]:
        saved, expected = (torch.load(path, weights_only=False) for path in paths)
        assert saved.keys() == expected.keys() and saved["global_step"] == 8
        assert saved["epoch"] == expected["epoch"]
        torch.testing.assert_close(saved["state_dict"], expected["state_dict"])
        for states in zip(*(each.get("optimizer_states", []) for each in (saved, expected))):
            torch.testing.assert_close(*(each["state"] for each in states))
    assert ours.checkpoint_callback.best_model_path.endswith("epoch=1-step=8.ckpt")


class Summing(Small):
    def configure_optimizers(self):
        plain = torch.optim.SGD(self.parameters(), self.rate)
        return hvd.DistributedOptimizer(plain, self.named_parameters(), op=hvd.Sum)


def test_an_optimizer_that_the_module_has_wrapped_keeps_its_options(tmp_path):
    """Its sum doubles the step, beside the rate that the strategy has doubled."""
    model, twin = Summing(0.01, 2), Small(0.04, 4)
    twin.load_state_dict(model.state_dict())
    trainer_for(tmp_path / "ours", HorovodRayStrategy(2)).fit(model)
    trainer_for(tmp_path / "alone", "auto").fit(twin, Shuffled(twin.data))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_callback_outside_a_trial_fails_the_call(tmp_path):
    trainer = trainer_for(tmp_path, HorovodRayStrategy(1), callbacks=[TuneReportCallback()])
    assert (trainer.global_rank, trainer.world_size) == (0, 1)
    with pytest.raises(ValueError, match="(?s)in _fire.*only inside a Tune trial"):
        trainer.fit(Small())


def test_one_workers_exception_ends_the_fit(tmp_path):
    def fail(trainer, *_):
        assert (trainer.global_rank, trainer.global_step) != (1, 3), "the cause"

    callbacks = [LambdaCallback(on_train_batch_start=fail)]
    with pytest.raises(AssertionError, match="(?s)rank 1.*in fail.*the cause"):
        trainer_for(tmp_path, HorovodRayStrategy(2), callbacks=callbacks).fit(Small())


def test_tunes_helpers():
    with pytest.warns(PendingDeprecationWarning):
        bundles = get_tune_resources(2, 1, True, cpus_per_worker=3).bundles
    assert bundles == [{"CPU": 1}, {"CPU": 3, "GPU": 1}, {"CPU": 3, "GPU": 1}]
    with pytest.raises(ValueError, match="no hook on_lunch"):
        TuneReportCallback(on=["lunch"])
