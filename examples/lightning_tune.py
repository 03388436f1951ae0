"""Lightning on Ray workers, tuned by Ray Tune: python examples/lightning_tune.py"""

import argparse
from typing import Any, Dict, Sequence

import lightning
import torch
from ray import tune
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hvd_tf.lightning import HorovodRayPlugin, TuneReportCallback, get_tune_resources


class Digits(lightning.LightningModule):
    def __init__(self, rate: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        hidden = [nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(32, 10))

    def training_step(self, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: Any) -> None:
        is_right = self.layers(batch[0]).argmax(1) == batch[1]
        self.log("accuracy", is_right.float().mean(), sync_dist=True)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.hparams["rate"])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(examples(held_out=False), batch_size=32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(examples(held_out=True), batch_size=32)


def examples(held_out: bool) -> TensorDataset:
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    chosen = (torch.arange(len(labels)) % 5 == 0) == held_out
    return TensorDataset(images[chosen].float() / 16, labels[chosen])


def train(
    config: Dict[str, float],
    epochs: int = 10,
    hosts: int = 1,
    slots: int = 4,
    use_gpu: bool = False,
    callbacks: Sequence[Any] = (),
) -> lightning.Trainer:
    """Works alone, and as a Tune trainable."""
    trainer = lightning.Trainer(
        strategy=HorovodRayPlugin(hosts, slots, use_gpu),
        max_epochs=epochs,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Digits(config["rate"]))
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1, help="a trial takes one CPU more")
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--results", help="a folder; default: ~/ray_results")
    arguments = parser.parse_args()

    def trial(config: Dict[str, float]) -> None:
        train(config, slots=arguments.workers, callbacks=[TuneReportCallback("accuracy")])

    tuner = tune.Tuner(
        tune.with_resources(trial, get_tune_resources(arguments.workers)),
        param_space={"rate": tune.loguniform(0.003, 0.01)},
        tune_config=tune.TuneConfig(metric="accuracy", mode="max", num_samples=arguments.trials),
        run_config=tune.RunConfig(storage_path=arguments.results),
    )
    best: Any = tuner.fit().get_best_result()
    print(f"rate {best.config['rate']:.4f} reaches test accuracy: {best.metrics['accuracy']:.4f}")
