import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import dlop


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


OPCHECKS = {
    "basics.square": lambda: (leaf(3, 2).T,),
    "basics.add": lambda: (torch.randn(2, 3), torch.randn(3)),
    "basics.nonzero": lambda: (torch.tensor([0.0, 5, 0, 7]),),
    "gemm_relu.gemm_relu": lambda: (leaf(2, 3, 4), leaf(4, 5), leaf(5)),
    "gemm_relu.gemm_relu_backward": lambda: tuple(torch.randn(4, 2, 2)),
    "conv_relu.conv_relu": lambda: (leaf(2, 4, 7, 7), leaf(6, 2, 3, 3), None, 2, 1, 2),
    "dropout.dropout": lambda: (leaf(9), 0.25),
    "dropout.uniform": lambda: (torch.empty(9),),
    "dropout.normal": lambda: (torch.empty(9),),
    "intgemm.intgemm": lambda: tuple(torch.randint(-9, 9, (2, 3, 3), dtype=torch.int8)),
    "sparse.transpose": lambda: (torch.randn(2, 3),),
    "training.accumulate": lambda: (torch.randn(2, 3), torch.randn(3)),
    "bindings.reshape": lambda: (leaf(4), [2, 2]),
    "bindings.reverse": lambda: ([leaf(), leaf()],),
    "bindings.split": lambda: (leaf(),),
}


@pytest.mark.parametrize("name", OPCHECKS)
def test_opcheck(ops, name):
    library, op = name.split(".")
    results = torch.library.opcheck(getattr(ops(library), op), OPCHECKS[name]())
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_every_shape(ops, compiled, backend):
    conv_relu, gemm_relu, square = (
        ops("conv_relu").conv_relu,
        ops("gemm_relu").gemm_relu,
        ops("basics").square,
    )
    w, b = leaf(4, 3, 3, 3), leaf(4, 5)

    def model(x):
        return square(gemm_relu(conv_relu(x, w, stride=2, padding=1).permute(0, 2, 3, 1), b))

    def reference(x):
        return (torch.conv2d(x, w, stride=2, padding=1).relu().permute(0, 2, 3, 1) @ b).relu().square()

    fast = compiled(model, backend=backend)
    for shape in (2, 3, 11, 13), (5, 3, 8, 20), (3, 3, 9, 9):
        x = leaf(*shape)
        ours, theirs = fast(x), reference(x)
        assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
        gradients = (torch.autograd.grad(y.mean(), (x, w, b)) for y in (ours, theirs))
        assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_padding_is_never_read(ops, compiled):
    square = ops("basics").square
    x = torch.full((2, 4), torch.nan)[:, :2].fill_(3)
    y = compiled(lambda x: square(x), backend="inductor")(x)
    assert y.tolist() == [[9, 9], [9, 9]]
    with torch._subclasses.FakeTensorMode() as mode:
        assert square(mode.from_tensor(x)).stride() == y.stride() == (2, 1)


def test_a_data_dependent_shape(ops, compiled):
    nonzero = ops("basics").nonzero
    fast = compiled(lambda x: x[nonzero(x)] * 2)
    assert fast(torch.tensor([0.0, 5, 0, 7])).tolist() == [10, 14]
    assert fast(torch.zeros(6)).shape == (0,)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_mutation(ops, compiled, backend):
    accumulate = ops("training").accumulate

    def step(totals, x):
        before = totals * 1
        accumulate(totals[1], x)
        return before, totals * 1

    totals = torch.zeros(2, 3)
    before, after = compiled(step, backend=backend)(totals, torch.ones(3))
    assert (before.sum(1).tolist(), after.sum(1).tolist(), totals.sum(1).tolist()) == ([0, 0], [0, 3], [0, 3])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_random_calls_are_neither_merged_nor_frozen(ops, compiled, backend):
    dropout, x = ops("dropout").dropout, torch.ones(200, requires_grad=True)
    fast = compiled(lambda x: (dropout(x), dropout(x)), backend=backend)
    torch.manual_seed(1)
    (first, second), (third, _) = fast(x), fast(x)
    torch.manual_seed(1)
    assert fast(x)[0].equal(first) and not first.equal(second) and not first.equal(third)
    assert torch.autograd.grad(second.sum(), x)[0].equal(second)


def test_transforms_inside_a_graph(ops, compiled):
    square, x = ops("basics").square, torch.tensor([1.0, 2, 3])
    assert compiled(lambda x: torch.vmap(torch.func.grad(square))(x))(x).tolist() == [2, 4, 6]


def test_autocast_inside_a_graph(ops, compiled):
    square, x = ops("basics").square, torch.tensor([1.0, 2, 3])

    def mixed(x):
        with torch.autocast("cpu", torch.bfloat16):
            return square(x.bfloat16())

    assert_close(compiled(mixed)(x), x * x)


def test_a_refusal_while_tracing_gives_the_sizes(ops, compiled):
    gemm_relu = ops("gemm_relu").gemm_relu
    with pytest.raises(Exception, match=r"gemm_relu: 'b' must be f32\[K=3, N\]"):
        compiled(lambda a, b: gemm_relu(a, b))(torch.ones(2, 3), torch.ones(4, 5))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_an_op_with_no_output_is_kept(ops, compiled, backend):
    finite = ops("graphs").finite
    checked = compiled(lambda x: (finite(x), x + 1)[1], backend=backend)
    assert checked(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="finite: it met inf"):
        checked(torch.tensor([1, torch.inf]))


def test_meta_tensors(ops):
    y = ops("conv_relu").conv_relu(
        torch.empty(2, 3, 9, 9, device="meta"), torch.empty(4, 3, 3, 3, device="meta")
    )
    assert (y.device.type, y.shape) == ("meta", (2, 4, 7, 7))


class Model(torch.nn.Module):
    def __init__(self, get):
        super().__init__()
        self.gemm_relu, self.nonzero, self.dropout = (
            get("gemm_relu").gemm_relu,
            get("basics").nonzero,
            get("dropout").dropout,
        )
        self.w = torch.nn.Parameter(torch.randn(4, 3))

    def forward(self, x):
        y = self.dropout(self.gemm_relu(x, self.w), p=0.25)
        return y, self.nonzero(y.flatten())


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("direct", [False, True])
def test_export(ops, plugin, strict, direct):
    model = Model(plugin if direct else ops)
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (torch.randn(5, 4),), dynamic_shapes=shapes, strict=strict)
    assert "gemm_relu.gemm_relu.default" in {str(node.target) for node in program.graph.nodes}
    torch.export.save(program, file := io.BytesIO())
    x, results = torch.randn(7, 4), []
    for module in model, torch.export.load(file).module(), program.run_decompositions({}).module():
        torch.manual_seed(1)
        results.append(module(x))
    assert_close(results[1:], [results[0]] * 2)


def test_direct_calls_compile(plugin, compiled):
    basics, training, uniform = plugin("basics"), plugin("training"), plugin("dropout").uniform
    key = dlop.random.Key(2**64 - 1, 8, 3)

    def model(x, out):
        basics.add(x.detach(), b=uniform(x.detach(), key=key), out=out)
        return training.cast(basics.square(x), to="f64").detach(), basics.square(x)

    fast = compiled(model)
    for size in 3, 5:
        x, out = leaf(size), torch.empty(size)
        wide, y = fast(x, out)
        assert_close((wide, out), ((x * x).double(), x + uniform(out, key=key)))
        assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x)


@pytest.mark.full
def test_a_cached_graph_does_not_outlive_a_signature(tmp_path):
    source, script = (
        tmp_path / "basics.c",
        """
import torch, dlop
square = dlop.torch.register(dlop.library.compile("basics.c")).square
x = torch.tensor(3.0, requires_grad=True)
print(*torch.autograd.grad(torch.compile(lambda x: square(x), fullgraph=True)(x), x))
""",
    )
    text = (Path(__file__).parents[3] / "examples/basics/basics.c").read_text()
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}

    def run():
        return subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    source.write_text(text.replace('square, "square_backward"}', "square, NULL}"))
    assert "square: cannot differentiate with respect to 'x', since it has no backward" in run().stderr
    source.write_text(text)
    assert run().stdout == "tensor(6.)\n"
