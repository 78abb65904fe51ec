"""ONNX Runtime, with nodes that are made by hand and with PyTorch's exports."""

from dataclasses import replace

import numpy as np
import onnxruntime
import torch
from onnx import helper

import dlop
from conformance import numpy_targets, programs, torch_targets
from conformance.programs import Target, Transform


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    dlop.onnxruntime.register(programs.library(), options)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run_nodes(nodes, feed, outputs):
    """Every size is declared as a symbol, but for 1, which may broadcast."""
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [size if size == 1 else f"n{size}" for size in x.shape],
        )
        for name, x in feed.items()
    ]
    graph = helper.make_graph(nodes, "model", inputs, map(helper.make_empty_tensor_value_info, outputs))
    domains = [helper.make_opsetid("", 20), helper.make_opsetid(programs.library().__name__, 1)]
    return session_of(helper.make_model(graph, opset_imports=domains, ir_version=10)).run(None, feed)


def attribute(name, value):
    if name == "key":
        return list(value[:2])
    if isinstance(value, type):
        return helper.np_dtype_to_tensor_dtype(np.dtype(value))
    if isinstance(value, list) and isinstance(value[0], str):
        return "".join(f"{item}\0" for item in value)
    return value


def feed_of(inputs):
    return {f"x{at}": numpy_targets.dense(x) for at, x in enumerate(programs.leaves(inputs))}


def node(lib, name):
    op = lib[name]

    def call(*inputs, **attributes):
        types = op.infer(*inputs, **{name: value for name, value in attributes.items() if name != "key"})
        types = [] if types is None else [types] if isinstance(types, dlop.TensorType) else types
        outputs = [f"y{at}" for at, each in enumerate(types) if each is not None]
        feed = feed_of(inputs)
        attributes = {name: attribute(name, value) for name, value in attributes.items()}
        made = helper.make_node(name, feed, outputs, domain=lib.__name__, **attributes)
        # A graph needs an output, even if the node has none.
        *results, _ = run_nodes(
            [made, helper.make_node("Constant", [], ["one"], value_int=1)], feed, [*outputs, "one"]
        )
        return results[0] if len(results) == 1 else results

    return call


def reference_node(xp, lib, feature):
    """The reference, for inputs that ONNX Runtime's own Identity takes."""

    def call(*inputs, **attributes):
        if feed := feed_of(inputs):
            nodes = [helper.make_node("Identity", [name], [f"{name}_copy"]) for name in feed]
            run_nodes(nodes, feed, [f"{name}_copy" for name in feed])
        return feature.reference(xp, *inputs, **attributes)

    return call


def onnx(program):
    model = torch_targets.Model(program.run)
    exported = torch.onnx.export(model, **torch_targets.tracing(program), verbose=False).model_proto

    def run(*inputs):
        session = session_of(exported)
        feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    return program.but(run)


EXPORTS = replace(
    torch_targets.OPERATORS,
    name="onnx_export",
    transforms=torch_targets.TRANSFORMS | {"onnx": Transform(onnx, changes_values=False)},
    chains=[("onnx", *chain) for chain in programs.singles(torch_targets.TRANSFORMS)],
    quick_shares=(1, 0.01),
    sizes=(programs.SIZES,),
)
TARGETS = [
    Target("onnx_node", numpy_targets.xp, node, reference=reference_node),
    EXPORTS,
    replace(EXPORTS, name="onnx_direct", op=torch_targets.direct, chains=[("onnx",)], quick_shares=(0.1, 0)),
]
