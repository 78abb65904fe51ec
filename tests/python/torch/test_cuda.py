import pytest
import torch
from torch.testing import assert_close

import dlop

pytestmark = pytest.mark.gpu


def test_forward_and_backward_run_on_the_current_stream(ops):
    a, w = torch.zeros(4, 8, device="cuda"), torch.randn(8, 2, device="cuda", requires_grad=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        ours, theirs = ops("gemm_relu").gemm_relu(a.fill_(3), w), (a @ w).relu()
        assert_close(ours, theirs)
        assert_close(torch.autograd.grad(ours.sum(), w), torch.autograd.grad(theirs.sum(), w))


def test_a_captured_dropout_draws_anew_and_follows_the_seed(ops):
    dropout, x = ops("dropout").dropout, torch.ones(1000, device="cuda")
    torch.manual_seed(1)
    eager = dropout(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = dropout(x)
    torch.manual_seed(1)
    graph.replay()
    assert y.equal(eager)
    graph.replay()
    assert not y.equal(eager)


def test_gemm_follows_the_tf32_setting(ops):
    a = torch.randn(256, 256, device="cuda")
    exact, errors = (a.double() @ a.double()).relu(), []
    for precision in "high", "highest":
        torch.set_float32_matmul_precision(precision)
        errors.append((ops("gemm_relu").gemm_relu(a, a) - exact).abs().max())
    assert errors[1] < errors[0] / 20


def test_mixed_devices_are_refused(ops):
    with pytest.raises(dlop.ArgumentError, match="gemm_relu: "):
        ops("gemm_relu").gemm_relu(torch.eye(2, device="cuda"), torch.eye(2))
