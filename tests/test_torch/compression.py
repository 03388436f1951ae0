"""Shows in which dtype gradients have travelled."""

import torch


def assert_sent_as(dtype, model, last_bias, synchronize):
    """A value that all ranks have comes back rounded to that dtype, and to no other."""
    value = torch.tensor(3 * (1 + 2**-9 + 2**-14))
    model.zero_grad()
    (model(torch.ones(1, 64)) * value).sum().backward()
    synchronize()
    expected = value.to(dtype).float()
    torch.testing.assert_close(last_bias.grad, expected.expand(10), rtol=1e-6, atol=0)
