"""A script of 2021, for ray_lightning and pytorch_lightning. Usage: FOLDER RAY_ADDRESS [tune]"""

import sys

import pytorch_lightning as pl
import torch
from harness import cluster
from ray import tune
from ray_lightning import HorovodRayPlugin
from ray_lightning.tune import TuneReportCallback, get_tune_ddp_resources
from torch.utils.data import DataLoader

DATA = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))


class Model(pl.LightningModule):
    def __init__(self, rate):
        super().__init__()
        torch.manual_seed(0)
        self.rate, self.layer = rate, torch.nn.Linear(3, 1)

    def forward(self, batch):
        return self.layer(batch)

    def training_step(self, batch, index):
        return (self(batch) - 1).square().mean()

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)

    def train_dataloader(self):
        return DataLoader(DATA, len(DATA))

    val_dataloader = test_dataloader = train_dataloader


def trainer_for(folder, **options):
    return pl.Trainer(max_epochs=3, default_root_dir=folder, logger=False, **options)


def distributed(folder, **options):
    plugin = HorovodRayPlugin(num_hosts=1, num_slots=2, use_gpu=False)
    old = dict(gpus=0, checkpoint_callback=False, progress_bar_refresh_rate=0)
    return trainer_for(folder, plugins=[plugin], **old, **options)


def main(folder, address, *modes):
    cluster.connect(address)
    twin = Model(0.2)  # the strategy multiplies the rate by the workers
    alone = trainer_for(folder, enable_checkpointing=False, enable_progress_bar=False)
    alone.fit(twin)
    loss = alone.callback_metrics["val_loss"].item()
    if modes:

        def trial(config):
            distributed(folder, callbacks=[TuneReportCallback()]).fit(Model(config["rate"]))

        resources = get_tune_ddp_resources(num_workers=2)
        analysis = tune.run(
            trial, config={"rate": 0.1}, resources_per_trial=resources, storage_path=folder
        )
        (result,) = analysis.results.values()
        assert result["training_iteration"] == 3
        torch.testing.assert_close(result["val_loss"], loss, atol=1e-5, rtol=0)
    else:
        model, trainer = Model(0.1), distributed(folder)
        trainer.fit(model)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
        torch.testing.assert_close(trainer.test(model)[0]["val_loss"], loss, atol=1e-5, rtol=0)
        predicted = trainer.predict(model, DataLoader(DATA[:15], 4))
        torch.testing.assert_close(torch.cat(predicted), twin(DATA[:15]))
    assert "lightning.pytorch" not in sys.modules or modes
    print("all is well")


if __name__ == "__main__":
    main(*sys.argv[1:])
