"""Training that survives lost workers: hvdrun -np 2 --min-np 1 python examples/torch_elastic.py

Kill one of the workers while it runs. The other goes on from the last commit, and a new one joins.
"""

import argparse
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, Subset, TensorDataset

import hvd_tf.torch as hvd

BATCH, RATE = 32, 0.05

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
arguments = parser.parse_args()
hvd.init()
torch.set_num_threads(1)

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
training_set = Subset(digits, [i for i in range(len(digits)) if i % 5])
sampler = hvd.elastic.ElasticSampler(training_set)
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=RATE * hvd.size(), momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())


def scale_rate() -> None:
    optimizer.param_groups[0]["lr"] = RATE * hvd.size()


@hvd.elastic.run
def train(state: Any) -> None:
    while sampler.epoch < arguments.epochs:
        for index, (batch, answers) in enumerate(DataLoader(training_set, BATCH, sampler=sampler)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), answers).backward()
            optimizer.step()
            sampler.record_batch(index, BATCH)
            state.commit()
        sampler.set_epoch(sampler.epoch + 1)
        if hvd.rank() == 0:
            test_images, test_labels = digits[::5]
            accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
            print(f"epoch {sampler.epoch} on {hvd.size()} workers, test accuracy: {accuracy:.4f}")


state = hvd.elastic.TorchState(model, optimizer, sampler=sampler)
state.register_reset_callbacks([scale_rate])
train(state)
