"""Wrote format_2.pt, on two ranks at commit 1af1dba. It must keep loading: never write it again."""

import sys

import torch
import torch.distributed as dist

import hvd_tf.torch as hvd
from hvd_tf.torch import ddp

dist.init_process_group("hvd_tf")
torch.manual_seed(0)
x = torch.randn(4, 64)
model = torch.nn.Linear(64, 16)  # just large enough to be split
first_weights = {name: value.clone() for name, value in model.state_dict().items()}
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, sharded=True)
for _ in range(2):
    optimizer.zero_grad()
    model(x[hvd.rank() :: 2]).square().mean().backward()
    optimizer.step()
optimizer.zero_grad()

state = ddp.OptimizerHookState(torch.optim.SGD, 0.1, momentum=0.9)
fused = torch.nn.Linear(64, 1)
parallel = torch.nn.parallel.DistributedDataParallel(fused)
parallel.register_comm_hook(None, ddp.hook_then_optimizer(ddp.allreduce_hook, state))
parallel(x).sum().backward()
hooked = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1))
hooked.register_comm_hook(None, ddp.fp16_compress_hook)

saved = dict(x=x, first_weights=first_weights, model=model, hooked=hooked)
saved.update(optimizer=optimizer, optimizer_dict=optimizer.state_dict())
saved.update(fused=fused, state=state, state_dict=state.state_dict(fused.parameters()))
if hvd.rank() == 0:
    torch.save(saved, sys.argv[1])
