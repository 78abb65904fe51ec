"""PyTorch models with plugin ops, through torch.onnx.export."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import dlop

DYNAMIC = [({0: torch.export.Dim.AUTO},)]


@pytest.fixture(scope="module")
def ops(plugin):
    return lambda name: dlop.torch.register(plugin(name))


def module_of(function):
    return type("Model", (torch.nn.Module,), {"forward": lambda self, *xs: function(*xs)})().eval()


def export(function, *inputs, **options):
    return torch.onnx.export(module_of(function), inputs, verbose=False, **options).model_proto


def run(made, *tensors):
    return made.run(None, {each.name: x.numpy() for each, x in zip(made.get_inputs(), tensors, strict=True)})


def test_a_model_gives_the_same_result_at_any_batch_size(ops, plugin, session):
    conv, dense, basics = ops("conv_relu"), plugin("gemm_relu"), ops("basics")
    ops("gemm_relu")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.filters, self.bias, self.weight = (
                torch.nn.Parameter(torch.randn(shape)) for shape in [(4, 3, 3, 3), (4,), (4, 5)]
            )

        def forward(self, x):
            x = conv.conv_relu(x, self.filters, self.bias, stride=2, padding=1).mean((2, 3))
            return basics.square(dense.gemm_relu(x, self.weight)) + 1

    torch.manual_seed(0)
    net = Net().eval()
    shapes = [{0: "batch", 2: "height"}]
    model = torch.onnx.export(
        net, (torch.randn(2, 3, 8, 8),), dynamic_shapes=shapes, verbose=False
    ).model_proto
    custom = [(node.domain, node.op_type) for node in model.graph.node if node.domain]
    assert custom == [("conv_relu", "conv_relu"), ("gemm_relu", "gemm_relu"), ("basics", "square")]
    assert {entry.version for entry in model.opset_import if entry.domain} == {1}
    made = session(model)
    for x in torch.randn(1, 3, 5, 8), torch.randn(7, 3, 12, 8):
        assert_allclose(run(made, x)[0], net(x).detach(), rtol=1e-4)


def test_every_kind_of_tensor_and_attribute(ops, session):
    authoring, bindings = ops("authoring"), ops("bindings")
    attributes = (-(2**40), 1 / 3, True, "é", torch.bfloat16, [], [0.1, 0.5], [True], ["", "ab"])

    def everything(x, scalar):
        return (
            *authoring.affine(x),
            *bindings.split(scalar),
            *bindings.reverse([scalar, scalar + 1]),
            *authoring.scale_each(scalar, [x, x[:2]])[1],
            ops("graphs").pair(x)[1],
            authoring.cast(scalar, torch.float64),
            bindings.attributes(*attributes),
            bindings.attributes(3, 0.1),
        )

    made = session(export(everything, torch.tensor([0.0, 5, 0, 7]), torch.tensor(3.0)))
    inputs = torch.tensor([1.0, 0, 2, 3]), torch.tensor(9.0)
    for ours, theirs in zip(run(made, *inputs), everything(*inputs), strict=True):
        assert_array_equal(ours, theirs.numpy(), strict=True)


def test_a_size_that_the_data_decides(ops, session):
    def model(x):
        index = ops("basics").nonzero(x)
        values, lengths = ops("authoring").runs(x.int())
        return index + 1, torch.ones(index.shape[0] + 1), values * lengths

    made = session(export(model, torch.tensor([0.0, 5, 0, 7])))
    for x in torch.tensor([[1.0, 1, 0, 3], [0, 0, 0, 0]]):
        for ours, theirs in zip(run(made, x), model(x), strict=True):
            assert_array_equal(ours, theirs.numpy(), strict=True)


def export_scaled(library, name, value, how):
    model, x = module_of(lambda x: library.scaled(x, **{name: value(x.shape[0])})), (torch.ones(4),)
    source = torch.export.export(model, x, dynamic_shapes=DYNAMIC) if how == "program" else model
    return model, torch.onnx.export(source, x, dynamic_shapes=DYNAMIC, verbose=False).model_proto


@pytest.mark.parametrize(
    ("name", "value", "how"),
    [
        ("by", lambda n: 1 / n, "operator"),
        ("plus", lambda n: n // 2, "direct"),
        ("by", lambda n: n**-0.5, "program"),
        ("by", lambda n: n, "operator"),
        ("plus", lambda n: n - 7, "program"),
    ],
)
def test_a_number_from_a_dynamic_size_follows_it(ops, plugin, session, name, value, how):
    model, exported = export_scaled((plugin if how == "direct" else ops)("graphs"), name, value, how)
    for x in torch.ones(4), torch.ones(10):
        assert_allclose(run(session(exported), x)[0], model(x), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [("negated", lambda n: n > 3), pytest.param("by", lambda n: 2 * float(1 / n), marks=pytest.mark.full)],
)
def test_any_other_attribute_from_a_dynamic_size_is_refused(ops, name, value):
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"scaled: .* '{name}' comes from a dynamic size"):
        export_scaled(ops("graphs"), name, value, "operator")


def assert_exports(session, model, examples, *others, how="module", **options):
    source = module_of(model)
    if how == "program":
        source = torch.export.export(source, examples, **options)
    with torch.inference_mode(how == "inference"):
        made = session(torch.onnx.export(source, examples, verbose=False, **options).model_proto)
    for inputs in examples, *others:
        for ours, theirs in zip(run(made, *inputs), model(*inputs), strict=True):
            assert_allclose(ours, theirs.numpy(), rtol=1e-6, strict=True)


@pytest.mark.parametrize("how", ["module", "program"])
def test_a_symbolic_int_gives_a_size(ops, session, how):
    def model(x):
        head = ops("real").head(x, x.shape[0] - 3)
        return head, torch.ones(head.shape[0] + 1), *ops("real").split(x.T, [2, x.shape[0] - 2])

    assert_exports(session, model, (torch.rand(6, 3),), (torch.rand(9, 3),), how=how, dynamic_shapes=DYNAMIC)


@pytest.mark.parametrize("how", ["module", "program", "inference"])
def test_ops_that_write(ops, session, how):
    real = ops("real")

    def model(x):
        turned, ws = x * 2, [x + 1, x[0] + 2]
        real.rope(turned, x[:, 0])
        real.sgd_any(ws, [x, x[1]], 1 / x.shape[0])
        real.sgd([], [], 0.1)
        real.swap(ws[0][0], ws[1])
        return turned, *real.rescale(ws), *ws, x + 0

    assert_exports(session, model, (torch.rand(4, 2),), (torch.rand(7, 2),), how=how, dynamic_shapes=DYNAMIC)


def test_several_lists_and_optional_attributes(ops, session):
    real = ops("real")

    def model(x, scale):
        lists = [x, x[0]], scale, [x.int(), x[1].int()]
        ys, total, negated = real.mix(*lists)
        clamped = real.clamp(x), real.clamp(x, 3.0, None), real.given(scale, 2, sizes=[4])
        return *ys, total, *negated, *real.mix(*lists, scale)[0], *real.chunk(x, 2), *clamped

    assert_exports(session, model, (torch.rand(3, 4) * 12, torch.tensor(0.5)))


def test_a_size_that_python_made_a_number_is_checked_by_the_model(ops, session):
    scaled = ops("graphs").scaled
    model = export(lambda x: scaled(x, 1 / math.sqrt(x.shape[0])), torch.ones(4), dynamic_shapes=DYNAMIC)
    assert run(session(model), torch.ones(4))[0].tolist() == [0.5] * 4
    with pytest.raises(Exception, match=r"invalid dimensions|cannot be reshaped"):
        run(session(model), torch.ones(9))


def test_a_program_that_was_exported_before(ops, session):
    """Its own guards on a size do not concern the op. It is unchanged afterwards."""

    def model(x):
        assert x.shape[0] < 100
        return ops("graphs").scaled(x.view(-1, 2), 0.5, 0, True), ops("graphs").exp_once(x)

    program, x = (
        torch.export.export(module_of(model), (torch.ones(4),), dynamic_shapes=DYNAMIC),
        torch.rand(10),
    )
    with torch.inference_mode():
        made = session(torch.onnx.export(program, verbose=False).model_proto)
    for ours, again, theirs in zip(run(made, x), program.module()(x), model(x), strict=True):
        assert_array_equal(ours, theirs)
        assert_array_equal(again, theirs)


def test_each_random_call_draws_its_own_numbers(ops, session):
    uniform, constant = ops("dropout").uniform, torch.ones(50)
    made = session(
        export(lambda x: torch.cat([uniform(y) for y in (x, x, constant, constant)]), torch.ones(50))
    )
    assert len(np.unique([run(made, constant) for _ in range(2)])) > 390


def test_random_ops(ops, session):
    dropout, x = ops("dropout").dropout, torch.ones(1000)
    made = session(export(lambda x: (dropout(x, 0.1), dropout(x, 0.1, key=[5, 8, 0])), x))
    (first, keyed), (second, _) = run(made, x), run(made, x)
    assert_array_equal(keyed, dropout(x, 0.1, key=[5, 8, 0]))
    assert_array_equal(np.unique(first), np.unique(keyed))
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("sparse.embedding_grad", lambda x: [x, torch.arange(2), 5], "'grad_w' is sparse"),
        ("authoring.reverse", lambda x: [torch.complex(*x)], "'x' is complex"),
        ("graphs.finite", lambda x: [x], "it has no output"),
    ],
    ids=["sparse", "complex", "no output"],
)
def test_what_onnx_cannot_express_is_named(ops, name, arguments, reason):
    library, op = name.split(".")
    operator = getattr(ops(library), op)
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"{op}: ONNX cannot express it, since {reason}"):
        export(lambda x: (operator(*arguments(x)), x + 1)[1], torch.ones(2, 3))


def test_direct_calls_export_without_register(tmp_path):
    source = Path(__file__).parents[3] / "examples/basics/basics.c"
    (tmp_path / "unseen.c").write_text(source.read_text().replace('"basics"', '"unseen"'))
    lib = dlop.library.compile(tmp_path / "unseen.c")
    model = export(lib.square, torch.ones(3))
    assert [(node.domain, node.op_type) for node in model.graph.node] == [("unseen", "square")]


@torch.no_grad()
def test_resnet(session):
    example = runpy.run_path(Path(__file__).parents[3] / "examples/resnet/resnet.py")
    original = example["pretrained"]()
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    model = torch.onnx.export(example["with_conv_relu"](original), (images,), verbose=False).model_proto
    assert [node.op_type for node in model.graph.node].count("conv_relu") == 9
    assert_allclose(run(session(model), images)[0], original(images), rtol=1e-4, atol=1e-4)
