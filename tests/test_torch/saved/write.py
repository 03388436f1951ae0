"""Wrote 0.1.pt, when run with version 0.1. That file must keep loading: never write it again."""

import sys

import torch
import torch.distributed as dist

import hvd_tf.torch as hvd
from hvd_tf.torch import ddp

dist.init_process_group("hvd_tf")
torch.manual_seed(0)
x = torch.randn(4, 3)
model = torch.nn.Sequential(torch.nn.Linear(3, 2), hvd.SyncBatchNorm(2))
optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
model(x).pow(3).sum().backward()
optimizer.step()

state = ddp.OptimizerHookState(torch.optim.SGD, 0.1, momentum=0.9)
fused = torch.nn.Linear(3, 1)
parallel = torch.nn.parallel.DistributedDataParallel(fused)
parallel.register_comm_hook(None, ddp.hook_then_optimizer(ddp.allreduce_hook, state))
parallel(x).sum().backward()
hooked = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
hooked.register_comm_hook(None, ddp.bf16_compress_hook)

public = {
    name: value
    for module in (hvd, ddp)
    for name, value in vars(module).items()
    if getattr(value, "__module__", "").startswith("hvd_tf._torch")
}
saved = dict(x=x, model=model, output=model.eval()(x), optimizer=optimizer, public=public)
saved.update(fused=fused, state=state, hooked=hooked)
saved.update(compressors=[hvd.Compression.none, hvd.Compression.fp16])
if hvd.rank() == 0:
    torch.save(saved, sys.argv[1])
