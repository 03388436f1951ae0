"""RayExecutor, on a cluster of two nodes. Each has two CPUs and four logical GPUs."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from harness import arrays, cluster

import hvd_tf as hvd
from hvd_tf._core import job
from hvd_tf._core.elastic.run import run
from hvd_tf._core.elastic.state import ObjectState
from hvd_tf.ray import ElasticRayExecutor, RayExecutor, ray_logger

PLACE = ["rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"]


@pytest.fixture(scope="module")
def addresses():
    with cluster.running(*[dict(num_cpus=2, num_gpus=4)] * 2) as both:
        cluster.connect(both[0])
        yield both


@pytest.fixture
def start(addresses):
    executors = []

    def start(settings=None, *arguments, extra_env_vars=None, **demand):
        executors.append(RayExecutor(RayExecutor.create_settings(**settings or {}), **demand))
        executors[-1].start(*arguments, extra_env_vars=extra_env_vars)
        return executors[-1]

    yield start
    for executor in executors:
        executor.shutdown()
    cluster.assert_nothing_is_left()


def sum_of_ranks(factor=1):
    hvd.init()
    return int(arrays.allreduce(hvd.rank() * factor))


def place():
    hvd.init()
    found = [getattr(hvd, name)() for name in PLACE]
    assert found == [int(os.environ[f"HOROVOD_{name.upper()}"]) for name in PLACE]
    assert os.environ["HOROVOD_HOSTNAME"] == ray.get_runtime_context().get_node_id()
    with open("/proc/self/maps") as maps:
        assert ("/dev/shm/hvd_tf-" in maps.read()) == (hvd.local_size() > 1)
    return (job.current().leaders[hvd.rank()], *found)


def trains_with_pytorch():
    from test_torch import models

    import hvd_tf.torch as hvd

    model, twin = models.twins()
    sgd = models.torch.optim.SGD
    models.train(model, hvd.DistributedOptimizer(sgd(model.parameters(), 0.1)), models.loss)
    models.train(twin, sgd(twin.parameters(), 0.1), models.whole_loss)
    models.assert_same_weights(model, twin)
    return hvd.size()


def test_a_worker_count_over_two_nodes(start):
    executor = start(num_workers=3)
    assert executor.run(place) == [
        (0, 0, 3, 0, 2, 0, 2),
        (0, 1, 3, 1, 2, 0, 1),
        (2, 2, 3, 0, 1, 1, 2),
    ]
    assert executor.run(trains_with_pytorch) == [3] * 3


def test_one_worker_on_a_cluster_that_srun_started(start):
    inherited = dict(SLURM_STEP_NUM_TASKS=3, PMI_SIZE=3, PMIX_RANK=1, WORLD_SIZE=8)
    assert start(num_workers=1, extra_env_vars=inherited).run(place) == [(0, 0, 1, 0, 1, 0, 1)]


def test_hosts_and_their_gpus(start):
    executor = start(num_hosts=2, num_workers_per_host=2, use_gpu=True, gpus_per_worker=2)
    assert [found[:2] for found in executor.run(place)] == [(0, 0), (0, 1), (2, 2), (2, 3)]
    seen = executor.run(lambda: (os.environ["CUDA_VISIBLE_DEVICES"].split(","), ray.get_gpu_ids()))
    for rank, (visible, own) in enumerate(seen):
        assert sorted(visible) == ["0", "1", "2", "3"] and visible[rank % 2] == str(own[0])
    assert executor.run(sum_of_ranks) == [6] * 4


class Counter:
    def __init__(self, start):
        hvd.init()
        self.count = start + hvd.rank()

    def bump(self):
        self.count += 1
        return self.count


def test_every_way_to_call(start):
    env = {"ANSWER": 42, "NCCL_SOCKET_IFNAME": "mine"}
    executor = start({"nics": {"lo"}}, Counter, [10], num_workers=2, extra_env_vars=env)
    assert executor.execute(Counter.bump) == [11, 12]
    assert executor.execute_single(Counter.bump) == 12
    assert executor.execute(Counter.bump) == [13, 13]
    assert executor.run(sum_of_ranks, kwargs={"factor": 5}) == [5, 5]
    assert ray.get(executor.run_remote(sum_of_ranks, [7])) == [7, 7]
    assert executor.run(lambda ref: ray.get(ref), [ray.put("late")]) == ["late"] * 2
    assert executor.run(lambda: [os.environ[name] for name in env]) == [["42", "mine"]] * 2
    executor.shutdown()
    with pytest.raises(RuntimeError, match=r"Call start\(\)"):
        executor.run(sum_of_ranks)


def test_two_executors_at_once(start):
    executors = [start(num_workers=2), start(num_hosts=1, num_workers_per_host=2)]

    def sums(executor, factor):
        return executor.run(lambda: {sum_of_ranks(factor) for _ in range(200)})

    assert list(ThreadPoolExecutor().map(sums, executors, [3, 4])) == [[{3}] * 2, [{4}] * 2]


def goes_wrong(how):
    sum_of_ranks()
    if hvd.rank() == 1:
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyError("the cause")
    sum_of_ranks()


@pytest.mark.parametrize("demand", [{"num_workers": 2}, {"num_hosts": 2}], ids=str)
def test_failures_reach_the_driver(start, demand):
    executor = start(**demand)
    began = time.monotonic()
    with pytest.raises(ray.exceptions.RayActorError, match=r"rank 1 on \S+ has died"):
        executor.run(goes_wrong, ["kill"])
    assert time.monotonic() - began < 10
    cluster.assert_nothing_is_left()

    for call in (executor.run, lambda *arguments: ray.get(executor.run_remote(*arguments))):
        executor.start()
        with pytest.raises(KeyError, match=r"(?s)rank 1.*in goes_wrong.*the cause"):
            call(goes_wrong, ["raise"])
        cluster.assert_nothing_is_left()


def test_resources_that_the_cluster_lacks(start):
    words = r"3 workers \(1 on each of 3 hosts\), each with 1 CPU.*2 with 2 CPU and 4 GPU"
    with pytest.raises(TimeoutError, match=words):
        start({"placement_group_timeout_s": 1}, num_hosts=3)


def test_an_inherited_placement_group(start):
    @ray.remote(num_cpus=0)
    def inside(count):
        executor = RayExecutor(RayExecutor.create_settings(), num_workers=count)
        executor.start()
        groups = executor.run(lambda: ray.util.get_current_placement_group().id)
        executor.shutdown()
        return groups

    group = ray.util.placement_group([{"CPU": 2}])
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
    inside = inside.options(scheduling_strategy=strategy)
    assert ray.get(inside.remote(2), timeout=120) == [group.id] * 2
    with pytest.raises(ValueError, match="Asked for 3 workers.*'CPU': 2"):
        ray.get(inside.remote(3), timeout=120)
    assert ray.util.placement_group_table(group)["state"] == "CREATED"
    ray.util.remove_placement_group(group)


def test_ray_client(addresses, start):
    cluster.connect(addresses[1])
    try:
        executor = start(num_workers=2)
        assert ray.util.client.ray.is_connected() and executor.run(sum_of_ranks) == [1, 1]
        with pytest.raises(ray.exceptions.RayActorError, match="rank 1 on"):
            executor.run(goes_wrong, ["kill"])
    finally:
        cluster.connect(addresses[0])


@pytest.mark.parametrize(
    "error, words, arguments",
    [
        (ValueError, "one of num_workers and num_hosts", {}),
        (ValueError, "not 2 and 1", dict(num_workers=2, num_hosts=1)),
        (ValueError, "num_workers must be .* not 0", dict(num_workers=0)),
        (ValueError, "use_gpu=False", dict(num_workers=1, gpus_per_worker=1)),
        (ValueError, "use_gpu=True", dict(num_workers=1, use_gpu=True, gpus_per_worker=0)),
        (ValueError, "positive min_workers", dict(max_workers=2)),
        (ValueError, "are 2, 2 and 1", dict(min_workers=2, max_workers=1)),
    ],
)
def test_bad_arguments(error, words, arguments):
    with pytest.raises(error, match=words):
        RayExecutor(RayExecutor.create_settings(), **arguments)


def counts_to_five(marker):
    hvd.init()

    @run
    def count(state):
        while state.step < 5 or hvd.size() < 2:
            if state.step == 2 and hvd.rank() == 0 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            state.step += int(arrays.allreduce(1)) // 2
            state.commit()
        ray_logger.log({"rank": hvd.rank()})
        return hvd.rank(), state.step

    return count(ObjectState(step=0))


def test_an_elastic_job_survives_a_death(start, tmp_path):
    executor, logs = start(min_workers=2, max_workers=2), []
    assert executor.run(counts_to_five, [tmp_path / "died"], None, [logs.append]) == [
        (0, 5),
        (1, 5),
    ]
    assert (tmp_path / "died").exists() and sorted(log["rank"] for log in logs) == [0, 1]

    older = ElasticRayExecutor(ElasticRayExecutor.create_settings(max_num_proc=1))
    older.start()
    with pytest.raises(RuntimeError, match="Every worker has failed"):
        older.run(lambda: 1 / 0)


def test_the_rest_of_the_interface(tmp_path):
    for key in ("first", "second"):
        RayExecutor.create_settings(ssh_identity_file=tmp_path / "key", ssh_str=key)
    assert (tmp_path / "key").read_text() == "first"
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
