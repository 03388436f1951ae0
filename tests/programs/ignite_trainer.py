"""ignite starts two ranks through Horovod's names. They must train as one process would."""

import copy

import ignite.distributed as idist
import torch
from ignite.engine import create_supervised_trainer


def train(model, optimizer, batches):
    create_supervised_trainer(model, optimizer, torch.nn.MSELoss()).run(batches, max_epochs=2)


def on_each_rank(local_rank):
    rank = idist.get_rank()
    assert idist.backend() == "horovod" and idist.get_world_size() == 2
    assert idist.all_reduce(rank + 1) == 3 and idist.all_gather(str(rank)) == ["0", "1"]
    torch.manual_seed(rank)
    model = idist.auto_model(torch.nn.Linear(4, 1))  # broadcasts rank 0's weights
    twin = copy.deepcopy(model)
    data = torch.randn(5, 6, 5, generator=torch.Generator().manual_seed(0))
    whole = [(batch[:, :4], batch[:, 4:]) for batch in data]
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), 0.1))
    train(model, optimizer, [(x[rank::2], y[rank::2]) for x, y in whole])
    train(twin, torch.optim.SGD(twin.parameters(), 0.1), whole)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert len(set(idist.all_gather(model.bias.item()))) == 1
    print("all is well")


if __name__ == "__main__":
    with idist.Parallel("horovod", nproc_per_node=2) as parallel:
        parallel.run(on_each_rank)
