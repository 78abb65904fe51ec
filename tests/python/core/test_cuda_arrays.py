"""The CUDA arrays of PyTorch, CuPy and JAX."""

import numpy as np
import pytest
import torch

import dlop

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def ops(plugin):
    return plugin("kernels")


def test_pytorch_on_its_current_stream(ops):
    x = torch.zeros(1, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        y = ops.square(x.fill_(3))
        assert (y.device, y.tolist()) == (x.device, [9])


def test_pytorch_gives_the_workspace_and_takes_it_back(ops):
    x = torch.ones(1, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ops.square_slowly(x, floats=1 << 24, out=x)
    assert torch.cuda.max_memory_allocated() >= before + (64 << 20)
    assert torch.cuda.memory_allocated() == before
    with pytest.raises(dlop.OutOfMemoryError, match="square_slowly"):
        ops.square_slowly(x, floats=1 << 42)


def test_pytorchs_graph_with_workspace_and_random_numbers(ops, plugin):
    dropout, x = plugin("dropout").dropout, torch.full((1000,), 2.0, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = dropout(ops.square_slowly(x, floats=256))
    ops.square_slowly(x.fill_(3), floats=16 << 20)
    torch.manual_seed(1)
    graph.replay()
    first = y.cpu()
    graph.replay()
    assert not torch.equal(y.cpu(), first)
    torch.manual_seed(1)
    assert torch.equal(first, dropout(torch.full_like(x, 9.0)).cpu())


@pytest.mark.filterwarnings("ignore:Sparse")
def test_pytorchs_csr(plugin):
    whole = torch.tensor([[0.0, 1, 2], [3, 0, 0]], device="cuda")
    assert torch.equal(plugin("sparse").transpose(whole.to_sparse_csr()).to_dense(), whole.T)


@pytest.mark.full
def test_past_two_to_the_31_elements(ops):
    x = torch.full((2**31 + 1,), 3, dtype=torch.float16, device="cuda")
    ops.square(x, out=x)
    assert (x[0].item(), x[-1].item()) == (9, 9)
    pairs = ops.same(x[-2:].expand(2**30 + 1, 2))
    assert pairs[-1].tolist() == [9, 9]


def test_ranges_and_determinism_change_no_result(plugin):
    conv, x = plugin("conv_relu").conv_relu, torch.ones(2, 8, 3, 3, device="cuda")
    switches = dlop.cuda.set_nvtx, dlop.cuda.set_deterministic
    for switch in switches:
        switch(True)
    try:
        assert (conv.vjp(x, x, None, torch.ones(2, 2, 1, 1, device="cuda"))[1].round() == 2).all()
    finally:
        for switch in switches:
            switch(False)


@pytest.mark.full
def test_cupy_on_its_current_stream(ops, plugin):
    import cupy
    import cupyx.scipy.sparse

    x = cupy.zeros(1, np.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(200_000_000)
        x.fill(3)
        y = ops.square_slowly(x, floats=10)
        assert (type(y), y.tolist()) == (cupy.ndarray, [9])

        stream.begin_capture()
        ops.square_slowly(x, floats=10, out=y)
        graph = stream.end_capture()
        x.fill(4)
        graph.launch()
        assert y.tolist() == [16]

    a = cupyx.scipy.sparse.csr_matrix(cupy.asarray([[0.0, 1, 2]]))
    assert plugin("sparse").transpose(a).toarray().tolist() == [[0], [1], [2]]


@pytest.mark.full
def test_jax(ops):
    import jax

    x = jax.device_put(np.float32([1, 2]), jax.devices("gpu")[0])
    y = ops.square_slowly(x + 1, floats=10)
    assert (y.device, (y + 1).tolist()) == (x.device, [5, 10])
    assert [ops.square(x[i]).tolist() for i in range(2)] == [1, 4]
    with pytest.raises(dlop.ArgumentError, match="immutable"):
        ops.square(x, out=x)
