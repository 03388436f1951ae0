"""Trains for ever, and reports each first step. Usage: elastic_recovery.py hvd_tf|torchrun"""

import json
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch_steps import RATE, batch_of, dense_model

import hvd_tf.torch as hvd


def train(state: Any = None) -> None:
    rank, size = (hvd.rank(), hvd.size()) if state else (dist.get_rank(), dist.get_world_size())
    x, labels = batch_of([rank])
    for step in range(sys.maxsize):
        optimizer.zero_grad()
        cross_entropy(model(x), labels).backward()
        optimizer.step()
        if step == 0:
            event = dict(
                event="trains", rank=rank, size=size, pid=os.getpid(), time=time.time(), step=0
            )
            print(f"<stdout>:@{json.dumps(event)}\n", end="", flush=True)
        if state and step % 10 == 9:
            state.commit()


torch.set_num_threads(1)
model = dense_model()
optimizer: Any = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
if sys.argv[1] == "torchrun":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    train()
else:
    hvd.init()
    optimizer = hvd.DistributedOptimizer(optimizer)
    hvd.elastic.run(train)(hvd.elastic.TorchState(model, optimizer))
