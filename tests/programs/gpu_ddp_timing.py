"""Times a DDP step with ResNet-50's parameters and little arithmetic. Rank 0 prints JSON."""

import json
import math
import statistics
import sys
import time

import torch
import torch.distributed as dist
from harness.launch import ROOT

import hvd_tf.torch as hvd
import hvd_tf.torch.ddp  # noqa: F401 (registers the back end)

sys.path.append(str(ROOT / "scripts" / "bench"))
import resnet  # noqa: E402

backend, device, store = sys.argv[1:4]
rounds, repeats, shrink = map(int, sys.argv[4:])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        counts = [math.prod(shape) // shrink + 1 for shape in resnet.gradient_shapes()]
        self.weights = torch.nn.ParameterList(torch.zeros(count) for count in counts)

    def forward(self, factor):
        return sum(weight.sum() for weight in self.weights) * factor


def milliseconds_per_step():
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(rounds):
        model.zero_grad()
        model(hvd.rank()).backward()
    # Reading a gradient waits for the device.
    assert model.module.weights[0].grad[0].item() == (hvd.size() - 1) / 2
    return (time.perf_counter() - start) / rounds * 1000


hvd.init()
place = dict(init_method=f"file://{store}", rank=hvd.rank(), world_size=hvd.size())
dist.init_process_group(backend, **({} if backend == "hvd_tf" else place))
model = torch.nn.parallel.DistributedDataParallel(Model().to(device))
times = [milliseconds_per_step() for _ in range(1 + repeats)][1:]
dist.destroy_process_group()
if hvd.rank() == 0:
    print(json.dumps({backend: statistics.median(times)}))
