"""A PyTorch script as written for Horovod, which resumes from its checkpoint of every 4 steps."""

import os

import horovod.torch as hvd
import numpy as np
import torch
from programs.elastic_numpy import say
from programs.restart_model import FIRST, MOMENTUM, RATE, batch, flat, maybe_die

STEPS = 12

hvd.init()
model = torch.nn.ParameterList(torch.tensor(each + hvd.rank()) for each in FIRST)
optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
start = 0
if hvd.rank() == 0 and os.path.exists("saved"):
    start, weights, state = torch.load("saved")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
start = hvd.broadcast_object(start)
hvd.broadcast_parameters(model.state_dict(), 0)
hvd.broadcast_optimizer_state(optimizer, 0)
say("starts", step=start)
for step in range(start, STEPS):
    x, y = map(torch.tensor, batch(step, hvd.rank(), hvd.size()))
    optimizer.zero_grad()
    maybe_die("step", step)
    (x @ model[0] @ model[1] - y).square().mean().backward()
    optimizer.step()
    if hvd.rank() == 0 and step % 4 == 3:
        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), "saved")
np.save(f"weights{hvd.rank()}", flat([*(each.detach().numpy() for each in model), STEPS]))
say("done", step=STEPS)
