"""Elastic PyTorch."""

import random
import re

import psutil
import torch
from harness import elastic, restarts
from harness.launch import ROOT
from harness.ranks import on
from programs import restart_model

import hvd_tf.torch as hvd


def test_a_script_grows_and_loses_rank_0(tmp_path):
    elastic.check_framework(tmp_path, "torch")


def test_the_example_learns_although_a_worker_is_killed(tmp_path):
    example = [ROOT / "examples" / "torch_elastic.py"]
    with elastic.ElasticJob(tmp_path, {"localhost": 2}, example, ["--min-np", 1]) as job:
        job.wait_for("epoch 1 on 2 workers")
        processes = psutil.Process(job.process.pid).children(recursive=True)
        next(each for each in processes if each.cmdline()[1:] == [str(example[0])]).kill()
        assert job.wait() == 0 and "the job's size is 1" in job.output, job.output
        assert float(re.findall(r"epoch 20 .*accuracy: ([\d.]+)", job.output)[0]) >= 0.95


def test_max_restarts_starts_a_script_from_its_first_line(tmp_path):
    (tmp_path / "die-step-0-6").touch()
    program = [restarts.PROGRAMS / "restart_torch.py"]
    with restarts.job_of(tmp_path, {"localhost": 2}, program, 1) as job:
        job.finish(restart_model.alone, 1e-9)
        assert [event["step"] for event in job.events("starts")] == [0, 0, 4, 4]
        assert "all ranks start again from the script's first line" in job.output, job.output


def test_a_new_worker_refuses_a_broadcast_that_the_state_does_not_make_up(tmp_path):
    program = """
import time, torch, hvd_tf.torch as hvd
hvd.init()
model, teacher = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
hvd.broadcast_parameters(model.state_dict(), 0)
hvd.broadcast_parameters({"teacher": teacher.weight}, 0)
@hvd.elastic.run
def train(state):
    print("trains at", hvd.size(), flush=True)
    while True:
        state.commit()
        time.sleep(0.01)
train(hvd.elastic.TorchState(model))
"""
    with elastic.ElasticJob(tmp_path, {"localhost": 1}, ["-c", program]) as job:
        job.wait_for("trains at 1")
        job.set_hosts({"localhost": 2})
        job.wait_for("broadcasts 'teacher' before hvd.elastic.run, but the state does not hold it")
        assert "[1]<stdout>:trains" not in job.output, job.output


def test_a_torch_distributed_group_is_made_again_after_a_reset(tmp_path):
    program = """
import pytest, torch, torch.distributed as dist, hvd_tf.torch.ddp
from programs.elastic_numpy import State, run
from hvd_tf._core.errors import HostsUpdatedInterrupt
dist.init_process_group("hvd_tf")
@run
def train(state):
    if state.step:
        with pytest.raises(RuntimeError, match="from before a reset"):
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        dist.init_process_group("hvd_tf")
    total = torch.ones(1)
    dist.all_reduce(total)
    state.step += 1
    print(f"sum {state.step}: {total.item()}")
    if state.step == 1:
        raise HostsUpdatedInterrupt
train(State(step=0))
"""
    with elastic.ElasticJob(tmp_path, {"localhost": 2}, ["-c", program]) as job:
        assert job.wait() == 0 and job.output.count("sum 2: 2.0") == 2, job.output


@on(3)
def test_the_sampler_divides_what_is_left():
    order = list(range(20))
    random.Random(7 + 2).shuffle(order)
    sampler = hvd.elastic.ElasticSampler(range(20), seed=7)
    sampler.set_epoch(2)
    assert list(sampler) == (order + order[:1])[hvd.rank() :: 3]
    for done, rest in (6, order[6:] + order[6:7]), (19, order[19:] * 3), (21, []):
        sampler.load_state_dict({"epoch": 2, "processed_num": done})
        assert list(sampler) == rest[hvd.rank() :: 3] and len(sampler) == len(rest) // 3
    sampler.record_batch(0, 4)
    assert sampler.state_dict() == {"epoch": 2, "processed_num": 33}


@on(2)
def test_a_state_goes_back_and_takes_rank_0s():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    state = hvd.elastic.TorchState(model, optimizer, schedule=schedule, losses=[hvd.rank()])

    def step():
        model(torch.ones(1)).backward()
        optimizer.step()
        schedule.step()
        state.losses.append(model.bias.item())

    def snapshot():
        momentum = optimizer.state[model.bias]["momentum_buffer"].item()
        return model.bias.item(), momentum, schedule.last_epoch, list(state.losses)

    for _ in range(1 + hvd.rank()):
        step()
    state.commit()
    committed = snapshot()
    for _ in range(2):
        step()
        state.restore()
        assert snapshot() == committed and model.bias.grad is None
    state.sync()
    assert snapshot() == hvd.broadcast_object(committed) and state.schedule is schedule
    state.model = other = torch.nn.Linear(1, 1, bias=False)
    saved = other.weight.item()
    torch.nn.init.ones_(other.weight)
    state.restore()
    assert other.weight.item() == saved
