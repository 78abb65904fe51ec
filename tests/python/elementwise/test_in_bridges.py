"""A generated op is an ordinary one to every bridge."""

import math

import jax
import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper

import dlop


@dlop.elementwise
def gated(x: float, w: float, low: float = -math.inf, high: float = math.inf) -> float:
    return min(max(x * x * w, low), high) if x > 0 else 0.0


X = np.array([[-1, 2, 3], [4, -5, 6]], np.float32)
W = np.array([1, 10, 100], np.float32)
Y = [[0, 40, 900], [16, 0, 3600]]


def test_pytorch():
    x, w = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (X, W))
    assert torch.autograd.gradcheck(gated, (x, w))
    assert torch.vmap(gated, (0, None))(x, w).tolist() == Y
    assert torch.compile(lambda x, w: gated(x, w), backend="aot_eager", fullgraph=True)(x, w).tolist() == Y


def test_jax():
    op = dlop.jax.register(gated.library).gated
    assert jax.jit(op)(X, W).tolist() == Y
    assert jax.grad(lambda w: op(X, w).sum())(W).tolist() == [16, 4, 45]


def run_in_onnxruntime(domain, *libraries):
    x, w, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xwy")
    graph = helper.make_graph([helper.make_node("gated", ["x", "w"], ["y"], domain=domain)], "g", [x, w], [y])
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(domain, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    for library in libraries:
        dlop.onnxruntime.register(library, options)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {"x": X, "w": W})[0].tolist()


def test_onnxruntime_runs_an_export_with_the_function_or_its_saved_plugin(tmp_path):
    """Stored files hold the domain, so it may never change."""
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x, w: gated(x, w)})().eval()
    (node,) = torch.onnx.export(module, (torch.tensor(X), torch.tensor(W)), verbose=False).model.graph
    assert node.domain == "gated_6d2ae45b"
    gated.save(tmp_path / "gated.so")
    saved = dlop.library.load(tmp_path / "gated.so")
    for libraries in [gated.library], [saved], [saved, gated.library], [gated.library, saved]:
        assert run_in_onnxruntime(node.domain, *libraries) == Y
    assert run_in_onnxruntime("gated", saved) == Y
