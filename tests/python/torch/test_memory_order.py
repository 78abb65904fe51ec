import pytest
import torch
from torch.testing import assert_close


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)])
def test_real_and_traced_outputs_lie_alike(ops, compiled, backend, order):
    real = ops("real")

    def model(x):
        return real.twice(x), real.twice(x[:, 1:]), real.twice_like(x), real.add_channel(x)

    x = torch.empty_permuted((2, 3, 4, 5), order).normal_().requires_grad_()
    last = (x + torch.arange(3).view(3, 1, 1)).contiguous(memory_format=torch.channels_last)
    expected = 2 * x, 2 * x[:, 1:], 2 * x, last
    assert [each.stride() for each in model(x.to("meta"))] == [each.stride() for each in expected]
    assert_close(model(x), expected, check_stride=True)
    with torch.no_grad():
        assert_close(compiled(model, backend=backend)(x), expected, check_stride=True)
    assert torch.autograd.grad(model(x)[0], x, x)[0].stride() == x.stride()


def test_an_order_of_sizes_that_depend_on_the_data(ops, compiled):
    twice, nonzero = ops("real").twice, ops("basics").nonzero

    def model(x):
        return twice(x[nonzero(x[:, 0])].T)

    assert_close(compiled(model)(torch.eye(3) + 1), 2 * (torch.eye(3) + 1).T)
