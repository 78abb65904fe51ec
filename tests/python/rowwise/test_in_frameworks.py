"""Generated ops have derivatives of every order in PyTorch and JAX, and leave as standard ONNX nodes."""

import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import torch
from row_programs import program
from rowwise_tools import define, llm, one_plugin

import dlop
import dlop.jax
import dlop.torch

SHAPES = {
    "rms_norm": [(2, 3, 4), (4,)],
    "layer_norm": [(3, 5), (5,), (5,)],
    "softmax": [(2, 5)],
    "rope": [(2, 3, 4), (3, 4), (3, 4)],
    "swiglu": [(2, 3), (1, 3)],
    "cross_entropy": [(3, 4)],
}
LABELS = [1, -100, 3]


@dlop.elementwise
def blend(a, b):
    return math.sin(a * b), a * a if a > 0 else math.exp(b)


def tripled(x, grad):
    return 3 * grad * x


@dlop.elementwise(vjp=tripled)
def snapped(x):
    return round(x)


def tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True) for shape in shapes
    ]


def check_to_third_order(function, inputs):
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)

    def gradient(*own):
        results = function(*own)
        total = sum(each.sin().sum() for each in (results if isinstance(results, tuple) else [results]))
        return torch.autograd.grad(total, own, create_graph=True, materialize_grads=True)

    assert torch.autograd.gradgradcheck(gradient, inputs, fast_mode=True)


@pytest.mark.parametrize("name", SHAPES)
def test_every_order_in_pytorch(plugin, name):
    rest = [torch.tensor(LABELS)] * (name == "cross_entropy")
    check_to_third_order(lambda *floats: plugin("llm")[name](*floats, *rest), tensors(*SHAPES[name]))


def test_every_order_of_an_elementwise_op():
    check_to_third_order(blend, tensors((2, 3), (3,)))


def test_forward_mode_follows_an_authors_own_derivative():
    x = torch.tensor([0.3, 1.7])
    torch.testing.assert_close(torch.func.jvp(snapped, (x,), (x,))[1], 3 * x * x)
    torch.testing.assert_close(torch.func.hessian(lambda x: snapped(x).sum())(x), 3 * torch.eye(2))


def test_hessians_match_those_of_the_formula(plugin):
    x, w = (each.detach() for each in tensors((2, 4), (4,)))
    expected = torch.func.hessian(lambda x, w: torch.rms_norm(x, (4,), w, 1e-6).sin().sum(), (0, 1))(x, w)
    for outer in torch.func.jacfwd, torch.func.jacrev:
        for inner in torch.func.jacfwd, torch.func.jacrev:
            ours = outer(inner(lambda x, w: llm.rms_norm(x, w).sin().sum(), (0, 1)), (0, 1))(x, w)
            torch.testing.assert_close(ours, expected)
    op = dlop.jax.register(plugin("llm")).rms_norm
    with jax.enable_x64(True):
        for outer in jax.jacfwd, jax.jacrev:
            for inner in jax.jacfwd, jax.jacrev:
                ours = jax.jit(outer(inner(lambda x, w: jnp.sin(op(x, w)).sum(), (0, 1)), (0, 1)))(
                    x.numpy(), w.numpy()
                )
                for mine, theirs in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
                    np.testing.assert_allclose(mine, theirs, atol=1e-10)


def test_every_order_in_jax(plugin):
    from jax.test_util import check_grads

    with jax.enable_x64(True):
        z, b = (each.detach().numpy() for each in tensors((3, 4), (4,)))
        loss = dlop.jax.register(plugin("llm")).cross_entropy
        check_grads(lambda z: loss(z, jnp.array(LABELS)), (z,), order=2)
        check_grads(dlop.jax.register(blend.library).blend, (z, b), order=2)


def test_it_compiles_and_is_a_module():
    x, w = tensors((3, 4), (4,))
    module = dlop.nn.Sequential(
        dlop.nn.Op(llm.rms_norm, w=torch.nn.Parameter(w.detach())), dlop.nn.Op(llm.softmax)
    )
    expected = torch.rms_norm(x, (4,), w, 1e-6).softmax(-1)
    compiled = torch.compile(lambda x: llm.softmax(llm.rms_norm(x, w)), backend="aot_eager", fullgraph=True)
    for function in compiled, module:
        result = function(x)
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(each, x, x, retain_graph=True) for each in (result, expected))
        )


def test_a_graph_from_another_process_finds_its_derived_ops(plugin):
    script = f"""
import torch, dlop, dlop.torch
dlop.torch.register(dlop.library.load({plugin("llm").__file__!r}))
x = torch.tensor([0.0, 1.0])
found = torch.ops._llm_twins.softmax_backward_twin_tangent.default(x, x, None, x)
assert torch.allclose(found, torch.tensor([-0.196612, 0.196612])), found
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_export_from_another_process_finds_its_derived_ops(plugin, tmp_path):
    op, x = dlop.jax.register(plugin("llm")).softmax, jnp.array([0.0, 1.0])
    export = jax.export.export(
        jax.jit(jax.hessian(lambda x: op(x)[0])),
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("dlop")],
    )(x)
    assert "_twin" in export.mlir_module()
    (tmp_path / "export").write_bytes(export.serialize())
    script = f"""
import jax, numpy as np, dlop, dlop.jax
dlop.jax.register(dlop.library.load({plugin("llm").__file__!r}))
x = np.float32([0, 1])
found = jax.export.deserialize(bytearray(open("export", "rb").read())).call(x)
np.testing.assert_allclose(found, jax.hessian(lambda x: jax.nn.softmax(x)[0])(x), rtol=1e-5)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


@pytest.mark.parametrize("trained", ["x", "cos", "sin"])
def test_only_the_inputs_that_a_gradient_reads_are_kept(plugin, trained):
    given = {name: torch.randn(3, 4, requires_grad=name == trained) for name in ("x", "cos", "sin")}
    x, cos, sin = given.values()
    expected = x * cos + torch.cat([-x[:, 2:], x[:, :2]], 1) * sin
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: kept.append(each.data_ptr()) or each, lambda x: x
    ):
        y = plugin("llm").rope(**given)
    assert kept == [each.data_ptr() for each in ((cos, sin) if trained == "x" else (x,))]
    grad = torch.randn(3, 4)
    torch.testing.assert_close(*(torch.autograd.grad(each, given[trained], grad) for each in (y, expected)))


@pytest.mark.parametrize("trains_cos", [False, True])
def test_a_pipeline_keeps_what_its_gradients_read(plugin, trains_cos):
    x, cos, sin = torch.randn(3, 4, requires_grad=True), torch.randn(4), torch.randn(4)
    cos, sin = torch.nn.Parameter(cos, trains_cos), torch.nn.Parameter(sin, False)
    model = dlop.nn.Sequential(
        dlop.nn.Op(plugin("llm").softmax), dlop.nn.Op(plugin("llm").rope, cos=cos, sin=sin)
    )
    p = x.softmax(-1)
    expected = p * cos + torch.cat([-p[:, 2:], p[:, :2]], 1) * sin
    trained, grad = [x, cos][: 1 + trains_cos], torch.randn(3, 4)
    torch.testing.assert_close(*(torch.autograd.grad(y, trained, grad) for y in (model(x), expected)))


def test_an_input_that_is_not_kept_spoils_no_higher_derivative():
    @dlop.rowwise("cube_and_log(a: f64[..., D], b: f64[..., D]) -> (y: f64[..., D])")
    def cube_and_log(a, b):
        return a * a * a + np.log(b) / b

    b = torch.rand(2, 3, dtype=torch.float64) + 1
    check_to_third_order(lambda a: cube_and_log(a, b), tensors((2, 3)))


def test_a_saved_plugin_needs_no_python(tmp_path):
    llm.swiglu.save(tmp_path / "swiglu.so")
    lib = dlop.library.load(tmp_path / "swiglu.so")
    assert [op.__name__ for op in lib] == ["swiglu", "swiglu_backward"]
    np.testing.assert_allclose(lib.swiglu(np.ones(1), np.full(1, 2.0)), 2 / (1 + math.exp(-1)))


def test_the_checker_finds_valid_labels_for_a_saved_loss(tmp_path):
    llm.cross_entropy.save(tmp_path / "loss.so")
    command = [sys.executable, "-m", "dlop", "check", "--quick", tmp_path / "loss.so"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "ok   cross_entropy (" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 0


def exported(function, *inputs):
    class Model(torch.nn.Module):
        def forward(self, *arguments):
            return function(*arguments)

    dynamic = [tuple({0: "rows"} if x.shape[:1] == inputs[0].shape[:1] else None for x in inputs)]
    with dlop.torch.standard_onnx_nodes():
        model = torch.onnx.export(Model().eval(), inputs, dynamic_shapes=dynamic, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda *given: session.run(
        None, {each.name: x.numpy() for each, x in zip(session.get_inputs(), given, strict=True)}
    )


@dlop.rowwise("whole(x: f32[..., D], n: i64[...]) -> (q: i8[..., D], wide: i64[..., D], m: i64[...])")
def whole(x, n):
    return x, x, n if x[0] > 0 else -1


@dlop.rowwise("fine(x: f64[..., 5], c: float = 0.1) -> (y: f64[..., 5], top: f64[...])")
def fine(x, c):
    return x * c + np.arange(len(x)) / 3 + np.arange(0.1, 0.55, 0.1) * (x * 1e-90 * 1e90), x[:0].max()


@dlop.rowwise("angle(x: f32[..., D], n: i64[...]) -> (y: f32[..., D])")
def angle(x, n):
    return x * np.arctan(n)


def test_standard_nodes_keep_to_the_rules_for_numbers():
    lib = one_plugin("numbers_exported", [whole, fine, angle])
    x, n = torch.tensor([[300.0, -2.7, math.nan, 1e30, -math.inf]] * 2), torch.tensor([2**40 + 1, 1])
    run = exported(lambda x, n, z: (*lib.whole(x, n), *lib.fine(z), lib.angle(x, n)), x, n, x.double())
    q, wide, m, y, top, turned = run(x, n, torch.ones(2, 5).double())
    assert q[0].tolist() == [127, -2, 0, 127, -128]
    assert wide[0].tolist() == [300, -2, 0, 2**63 - 1, -(2**63)]
    assert m.tolist() == n.tolist()
    np.testing.assert_allclose(y[0], 0.2 + np.arange(5) * (1 / 3 + 0.1), rtol=1e-14)
    assert top.tolist() == [-math.inf] * 2
    np.testing.assert_allclose(turned, x * n.atan()[:, None], rtol=1e-6)


def test_onnx_runtime_runs_standard_nodes_with_no_plugin(plugin):
    lib = plugin("llm")

    def block(x, w, label):
        x = lib.swiglu(lib.rope(lib.rms_norm(x, w), w.cos(), w.sin()), lib.layer_norm(x, w, w, eps=0.1))
        return lib.cross_entropy(lib.softmax(blend(x, w)[1]), label)

    x, w, label = torch.randn(5, 8), torch.randn(8), torch.tensor([*LABELS, -1, 0])
    run = exported(block, x[:3], w, label[:3])
    np.testing.assert_allclose(run(x, w, label)[0], block(x, w, label), rtol=1e-5)
    with pytest.raises(Exception, match="invalid index"):
        run(x, w, label + 7)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_as_standard_nodes(tmp_path, seed):
    op = one_plugin(f"exported{seed}", [getattr(define(tmp_path, program(seed)), f"f{seed}")])[f"f{seed}"]
    inputs = (
        torch.randn(3, 7),
        torch.randn(7),
        torch.randn(7),
        torch.randn(3),
        torch.tensor([0, -2, 6], dtype=torch.int32),
    )
    for ours, theirs in zip(exported(op, *inputs)(*inputs), op(*inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
