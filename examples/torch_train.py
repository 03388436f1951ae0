"""Training with PyTorch: hvdrun -np 2 python examples/torch_train.py --checkpoint model.pt"""

import argparse
import os
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import hvd_tf.torch as hvd

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--checkpoint", type=Path, help="saved after each epoch, and resumed from")
arguments = parser.parse_args()
hvd.init()
device = torch.device(f"cuda:{hvd.local_rank()}" if torch.cuda.is_available() else "cpu")
torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // hvd.local_size()))

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
training_set = Subset(digits, [i for i in range(len(digits)) if i % 5])
test_images, test_labels = (x[hvd.rank() :: hvd.size()].to(device) for x in digits[::5])
sampler: DistributedSampler = DistributedSampler(training_set, hvd.size(), hvd.rank())
loader = DataLoader(training_set, batch_size=32, sampler=sampler)

model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

# Only rank 0 needs to see the file.
first_epoch = 0
if hvd.rank() == 0 and arguments.checkpoint and arguments.checkpoint.exists():
    saved = torch.load(arguments.checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_epoch = saved["epochs"]
    print(f"resuming after epoch {first_epoch}")
first_epoch = hvd.broadcast_object(first_epoch)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)

for epoch in range(first_epoch, arguments.epochs):
    sampler.set_epoch(epoch)
    for step, (batch, answers) in enumerate(loader):
        # Over three epochs, the rate warms up from one rank's to that of the whole batch.
        warmth = min(1, (epoch + step / len(loader)) / 3)
        optimizer.param_groups[0]["lr"] = 0.05 * (1 + (hvd.size() - 1) * warmth)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch.to(device)), answers.to(device))
        loss.backward()
        optimizer.step()

    mean_loss = hvd.allreduce(loss.detach(), name="loss")
    right = hvd.allreduce((model(test_images).argmax(1) == test_labels).sum(), op=hvd.Sum)
    if hvd.rank() == 0:
        accuracy = right / len(labels[::5])
        print(f"epoch {epoch + 1}: loss {mean_loss:.3f}, test accuracy: {accuracy:.4f}")
    if hvd.rank() == 0 and arguments.checkpoint:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({**state, "epochs": epoch + 1}, f"{arguments.checkpoint}.new")
        os.replace(f"{arguments.checkpoint}.new", arguments.checkpoint)
