"""Jobs that no mpirun starts. The first argument names the scenario."""

import datetime
import os
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import hvd_tf.torch as hvd
from hvd_tf.torch import ddp  # noqa: F401

torch.set_num_threads(1)


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def step(is_ddp=True):
    """The mean gradient is (size + 1) / 2."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer, trained = torch.optim.SGD(model.parameters(), 1.0), model
    if is_ddp:
        trained = torch.nn.parallel.DistributedDataParallel(model)
    else:
        optimizer = hvd.DistributedOptimizer(optimizer)
    trained(torch.tensor([hvd.rank() + 1.0])).backward()
    optimizer.step()
    say(f"weight {model.weight.item():.1f} with {hvd.local_size()} of {hvd.size()} here")


def horovod():
    hvd.init()
    assert hvd.rank() == int(os.environ["RANK"])
    assert hvd.local_rank() == int(os.environ["LOCAL_RANK"])
    step(is_ddp=False)
    dist.init_process_group("hvd_tf")
    step()


def restarts(marker):
    """Rank 1 is killed in the first attempt, with rank 0 waiting for it."""
    dist.init_process_group("hvd_tf")
    if dist.get_rank() == 1 and not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
    step()
    dist.all_reduce(torch.ones(1 << 20))
    dist.destroy_process_group()


def child(rank, how, place):
    if how == "env":
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=place)
        options = {}
    elif how == "store":
        options = dict(store=dist.FileStore(place, 2))
    else:
        options = dict(init_method=f"tcp://127.0.0.1:{place}")
    dist.init_process_group("hvd_tf", rank=rank, world_size=2, **options)
    step()
    side = torch.tensor(rank + 1)
    dist.all_reduce(side, group=dist.new_group(backend="gloo"))
    assert side == 3
    dist.destroy_process_group()
    if rank == 0:
        time.sleep(2 * (how == "store"))  # longer than a rank outlives a dead peer
        say("saved")


def spawns(store):
    import torch._dynamo  # noqa: F401  (once, for all forked children)

    mp.start_processes(child, ("store", store), 2, start_method="fork")
    mp.start_processes(child, ("url", "29501"), 2, start_method="fork")
    mp.spawn(child, ("env", "29500"), 2)


def unsupervised(rank, fault, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK=str(rank), WORLD_SIZE="3")
    how, victim = fault.split()
    if how == "absent":
        if rank != int(victim):
            dist.init_process_group(
                "hvd_tf", None, datetime.timedelta(seconds=2), 3, rank, file_store(port)
            )
        return
    hvd.init()
    hvd.barrier()
    if rank == int(victim):
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "raises":
            raise KeyError("the cause")
    elif how != "returns":
        time.sleep(600)
    else:
        hvd.barrier()


def file_store(name):
    store = dist.FileStore(os.path.join(sys.argv[2], name))
    store.set_timeout(datetime.timedelta(seconds=2))
    return store


def has_no_supervisor(folder):
    """As under Kubeflow, nothing stops the other ranks when one fails."""
    faults = ["killed 0", "killed 2", "raises 1", "returns 0", "absent 2"]
    for port, fault in enumerate(faults, 29500):
        context = mp.get_context("fork")
        ranks = [context.Process(target=unsupervised, args=(r, fault, str(port))) for r in range(3)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        say(f"{fault}: failed", [rank for rank, process in enumerate(ranks) if process.exitcode])


def on_two_hosts(agent, *arguments):
    """Runs torchrun here and on beta."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=alpha"]
    first = subprocess.Popen([*command, "--node-rank=0", "--nproc-per-node=2", *arguments])
    second = subprocess.Popen([agent, "beta", *command, "--node-rank=1", *arguments])
    sys.exit(first.wait() or second.wait())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
