"""Times PyTorch steps with ResNet-50's parameters and little arithmetic. Rank 0 prints JSON.

"step" is the whole time, "host" the time until the calls return, and "blocked" how much longer
they take when the GPU is busy with earlier work.
"""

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
BUSY_MILLISECONDS = 200


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        counts = [math.prod(shape) // shrink + 1 for shape in resnet.gradient_shapes()]
        self.weights = torch.nn.ParameterList(torch.zeros(count) for count in counts)

    def forward(self, factor):
        return sum(weight.sum() for weight in self.weights) * factor


def milliseconds(step, count, wait, busy=0):
    hvd.barrier()
    if busy and device == "cuda":
        torch.cuda._sleep(busy * 2 * 10**6)  # cycles, at about 2 GHz
    start = time.perf_counter()
    for _ in range(count):
        step()
    returned = time.perf_counter()
    if device == "cuda":
        torch.cuda.synchronize()
    return ((time.perf_counter() if wait else returned) - start) / count * 1000


def measure(steps):
    """The contenders take turns."""
    kinds = dict(step=(rounds, True), host=(1, False), busy=(1, False, BUSY_MILLISECONDS))
    samples = {(name, kind): [] for name in steps for kind in kinds}
    for _ in range(1 + repeats):
        for (name, kind), each in samples.items():
            each.append(milliseconds(steps[name], *kinds[kind]))
    times = {" ".join(key): statistics.median(each[1:]) for key, each in samples.items()}
    for name in steps:
        times[f"{name} blocked"] = times.pop(f"{name} busy") - times[f"{name} host"]
    return times


def stepper(model, optimizer=None):
    def step():
        model.zero_grad()
        model(hvd.rank()).backward()
        if optimizer:
            optimizer.step()

    return step


def adam(**options):
    model = Model().to(device)
    plain = torch.optim.Adam(model.parameters(), fused=True)
    return stepper(model, hvd.DistributedOptimizer(plain, model.named_parameters(), **options))


hvd.init()
place = dict(init_method=f"file://{store}", rank=hvd.rank(), world_size=hvd.size())
dist.init_process_group(backend, **({} if backend == "hvd_tf" else place))
parallel = torch.nn.parallel.DistributedDataParallel(Model().to(device))
steps = {backend: stepper(parallel)}
if backend == "hvd_tf":
    steps.update(unsharded=adam(), sharded=adam(sharded=True))
times = measure(steps)
assert parallel.module.weights[0].grad[0].item() == (hvd.size() - 1) / 2
dist.destroy_process_group()
if hvd.rank() == 0:
    print(json.dumps(times))
