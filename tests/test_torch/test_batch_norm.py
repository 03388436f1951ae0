"""SyncBatchNorm against plain batch norm on the whole batch."""

import pytest
import torch
from harness.ranks import on

import hvd_tf.torch as hvd


@on(1, 3)
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None, "affine": False}, {"track_running_stats": False}]
)
def test_sync_batch_norm(options):
    torch.manual_seed(0)
    ours, plain = hvd.SyncBatchNorm(4, **options), torch.nn.BatchNorm2d(4, **options)
    sizes = [5, 0, 2][: hvd.size()]
    for is_training in (True, True, False):
        whole = (torch.randn(sum(sizes), 3, 2, 4) + 10).permute(0, 3, 1, 2).requires_grad_()
        weights = torch.randn(whole.shape)
        part = whole.detach().split(sizes)[hvd.rank()].requires_grad_()
        expected, actual = plain.train(is_training)(whole), ours.train(is_training)(part)
        (expected * weights).sum().backward()
        (actual * weights.split(sizes)[hvd.rank()]).sum().backward()
        for a, b in [(actual, expected), (part.grad, whole.grad)]:
            torch.testing.assert_close(a, b.split(sizes)[hvd.rank()], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    for a, b in zip(ours.parameters(), plain.parameters()):
        torch.testing.assert_close(hvd.allreduce(a.grad, op=hvd.Sum), b.grad, atol=1e-3, rtol=1e-4)


@on(3)
def test_a_batch_that_is_empty_on_every_rank_leaves_the_statistics():
    ours, plain = hvd.SyncBatchNorm(4), torch.nn.BatchNorm1d(4)
    assert ours(torch.ones(0, 4)).shape == plain(torch.ones(0, 4)).shape
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
