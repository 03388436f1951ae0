"""Runs jobs on a real Spark with two executors, of two task slots and two made-up GPUs each."""

import io
import os
import re
import signal
import sys
import time
from pathlib import Path

import horovod.spark
import numpy as np
import psutil
import pyspark
import pytest

FOLDER = Path(sys.argv[1])


def start_spark():
    discovery = FOLDER / "gpus.sh"
    discovery.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["4","5","6","7"]}'\n""")
    discovery.chmod(0o755)
    # One worker, so that its two executors get different GPUs.
    settings = pyspark.SparkConf().setMaster("local-cluster[1,4,1024]")
    for name, value in {
        "executor.cores": 2,
        "executor.memory": "512m",
        "executor.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "worker.resource.gpu.amount": 4,
        "worker.resource.gpu.discoveryScript": discovery,
        "executor.resource.gpu.amount": 2,
        "task.resource.gpu.amount": 1,
        "scheduler.minRegisteredResourcesRatio": 1,
        "cores.max": 4,
        "ui.enabled": "false",
        "ui.showConsoleProgress": "false",
    }.items():
        settings.set(f"spark.{name}", str(value))
    os.environ.update(SPARK_SCALA_VERSION="2.13", SPARK_LOCAL_IP="127.0.0.1")
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_DIRS=str(FOLDER))
    os.environ["TMPDIR"] = str(FOLDER)
    # The worker writes below Spark's home.
    (FOLDER / "home").mkdir()
    for part in "bin", "jars", "python":
        (FOLDER / "home" / part).symlink_to(Path(pyspark.__file__).parent / part)
    os.environ["SPARK_HOME"] = str(FOLDER / "home")
    context = pyspark.SparkContext(conf=settings)
    context.setLogLevel("FATAL")
    return context


def train(data, rate):
    """Fits the mean of the data, of which each rank has a part."""
    from harness.arrays import allreduce

    import hvd_tf as hvd

    hvd.init()
    weight = 0.0
    for _ in range(3):
        gradient = (weight - data[hvd.rank() :: hvd.size()]).mean()
        weight -= rate * allreduce(gradient, op=hvd.Average)
    print("done", os.environ["GREETING"])
    print("a warning", file=sys.stderr)
    executor = next(p.pid for p in psutil.Process().parents() if p.name() == "java")
    gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[hvd.local_rank()]
    return hvd.rank(), hvd.local_size(), weight, executor, gpu


def fail(how):
    from harness.arrays import barrier

    import hvd_tf as hvd

    hvd.init()
    (FOLDER / f"pid-{os.getpid()}").touch()
    barrier()
    if hvd.rank() == 1:
        {}["the cause"] if how == "raises" else os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def fit(inputs, targets):
    """As Horovod's users write it. Rank 1 starts from other weights."""
    import horovod.torch as hvd
    import torch

    hvd.init()
    torch.manual_seed(hvd.rank())
    model = torch.nn.Linear(3, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    rows = torch.utils.data.TensorDataset(torch.tensor(inputs), torch.tensor(targets))
    sampler = torch.utils.data.DistributedSampler(rows, hvd.size(), hvd.rank(), shuffle=False)
    for x, y in torch.utils.data.DataLoader(rows, 4 // hvd.size(), sampler=sampler, num_workers=1):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return model.weight.detach().numpy()


def check_fit():
    inputs = np.random.default_rng(0).normal(size=(16, 3))
    data = inputs, inputs @ [[1.0], [2.0], [3.0]]
    (alone,) = horovod.spark.run(fit, data, num_proc=1)
    np.testing.assert_allclose(horovod.spark.run(fit, data, num_proc=2), [alone] * 2, rtol=1e-12)


def init_on_rank_0():
    import hvd_tf as hvd

    if os.environ["HOROVOD_RANK"] == "0":
        hvd.init()


def main():
    with pytest.raises(RuntimeError, match="no active SparkContext"):
        horovod.spark.run(print)
    context = start_spark()

    data, out, err = np.arange(8.0) ** 2, io.StringIO(), io.StringIO()
    options = dict(env={"GREETING": "é 1"}, stdout=out, stderr=err)
    results = horovod.spark.run(train, (data,), {"rate": 0.5}, 4, **options)
    ranks, local_sizes, weights, executors, gpus = zip(*results)
    assert ranks == (0, 1, 2, 3) and set(local_sizes) == {4}, results
    np.testing.assert_allclose(weights, data.mean() * (1 - 0.5**3))
    assert len(set(executors)) == 2 and sorted(gpus) == ["4", "5", "6", "7"], results
    assert sorted(out.getvalue().splitlines()) == [f"[{r}]<stdout>:done é 1" for r in range(4)]
    assert "[3]<stderr>:a warning\n" in err.getvalue()

    with pytest.raises(RuntimeError, match=re.compile("Rank 1 .*KeyError: 'the cause'", re.S)):
        horovod.spark.run(fail, ("raises",), num_proc=2)
    with pytest.raises(RuntimeError, match="Rank 1 on .* was killed by signal 9"):
        horovod.spark.run(fail, ("dies",), num_proc=2)
    with pytest.raises(RuntimeError, match="Rank 1 on .* has returned without hvd.init"):
        horovod.spark.run(init_on_rank_0, num_proc=2)
    assert not list(FOLDER.glob("hvd_tf-*"))  # as tasks that Spark has killed might leave
    pids = [int(path.name[4:]) for path in FOLDER.glob("pid-*")]
    left = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    assert len(pids) == 4 and not psutil.wait_procs(left, timeout=10)[1]

    check_fit()
    sizes = horovod.spark.run(lambda: os.environ["HOROVOD_SIZE"])
    assert sizes == [str(context.defaultParallelism)] * 4
    with pytest.raises(TimeoutError, match="0 of 5 tasks in 1 s"):
        horovod.spark.run(print, num_proc=5, start_timeout=1)
    context.stop()
    print("all is well")


main()
