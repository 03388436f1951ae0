"""PyTorch's other kinds of parallelism on the hvd_tf back end, against one process."""

import pytest
import torch
from harness.ranks import on
from torch.distributed import checkpoint, pipelining
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.nn.functional import cross_entropy

import hvd_tf.torch as hvd
from test_torch.models import assert_same_weights, batch, loss, sgd, train, twins, whole_loss
from test_torch.test_distributed.test_ddp import start


def mesh():
    start()
    return init_device_mesh("cpu", (hvd.size(),))


def assert_same_full_weights(model, twin):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs)


@on(3, "2+1")
def test_fsdp_gives_full_tensors_and_checkpoints(tmp_path):
    (model, twin), fresh = twins(), twins(1)[0]
    for each in (model[0], model, fresh):
        fully_shard(each, mesh=mesh())
    train(model, sgd(model), loss)
    train(twin, sgd(twin), whole_loss)
    assert_same_full_weights(model, twin)
    full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(full, dict(twin.state_dict()))
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(fresh.state_dict(), checkpoint_id=tmp_path)
    assert_same_full_weights(fresh, twin)


@on(2)
def test_tensor_parallelism():
    model, twin = twins()
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh(), plan)
    for each in (model, twin):
        train(each, sgd(each), whole_loss)
    assert_same_full_weights(model, twin)


@on(3, "2+1")
@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipeline_parallelism(schedule):
    start()
    rank, (model, twin) = hvd.rank(), twins()
    stage = pipelining.PipelineStage(model[rank], rank, 3, torch.device("cpu"))
    pipeline, optimizer = getattr(pipelining, schedule)(stage, 4, cross_entropy), sgd(model)
    for step in range(4):
        images, labels = batch(step, range(3))
        optimizer.zero_grad()
        pipeline.step(*[images][: rank == 0], target=labels if rank == 2 else None)
        optimizer.step()
    train(twin, sgd(twin), whole_loss)
    assert_same_weights(model[rank], twin[rank])
