"""ONNX Runtime, with nodes that are made by hand and with PyTorch's exports."""

import itertools
from dataclasses import replace

import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper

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
    """Every size is declared as a symbol, but for 1, which may broadcast. A Constant is an initializer."""
    constants = [
        numpy_helper.from_array(x.copy(), name) for name, x in feed.items() if isinstance(x, dlop.Constant)
    ]
    feed = {name: x for name, x in feed.items() if not isinstance(x, dlop.Constant)}
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [size if size == 1 else f"n{size}" for size in x.shape],
        )
        for name, x in feed.items()
    ]
    graph = helper.make_graph(
        nodes, "model", inputs, map(helper.make_empty_tensor_value_info, outputs), constants
    )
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
    op, form = lib[name], programs.form_of(lib[name])
    numbers = [each["name"] for each in form["attributes"] if each["type"] in ("int", "int[]", "float")]

    def call(*inputs, **attributes):
        types = op.infer(*inputs, **{name: value for name, value in attributes.items() if name != "key"})
        types = [] if types is None else [types] if isinstance(types, dlop.TensorType) else types
        outputs = [f"y{at}" for at, each in enumerate(types) if each is not None]
        is_written = [param["mut"] for param in form["inputs"]]
        written = programs.leaves([*itertools.compress(inputs, is_written)])
        if any(is_written) and not written:
            return None
        outputs += [f"new{at}" for at in range(len(written))]

        # NumPy's numbers become inputs, and Python's become attributes.
        changing = {name: np.array(x) for name, x in attributes.items() if isinstance(x, np.generic)}
        feed = feed_of(inputs)
        operands = [name if name in changing else "" for name in numbers if changing] + [*feed]
        fixed = {name: attribute(name, x) for name, x in attributes.items() if name not in changing}
        if none := [name for name, x in fixed.items() if x is None]:
            fixed["dlop.none"] = " ".join(none)
        made = helper.make_node(
            name + ".changing" * bool(changing), operands, outputs, domain=lib.__name__, **fixed
        )
        # A graph needs an output, even if the node has none.
        *results, _ = run_nodes(
            [made, helper.make_node("Constant", [], ["one"], value_int=1)], feed | changing, [*outputs, "one"]
        )
        for x in reversed(written):
            x[...] = results.pop()
        return results[0] if len(results) == 1 else results

    return programs.returning_written(call, form)


def reference_node(xp, lib, feature):
    """The reference, for inputs that ONNX Runtime's own Identity takes."""

    def call(*inputs, **attributes):
        if feed := feed_of(inputs):
            nodes = [helper.make_node("Identity", [name], [f"{name}_copy"]) for name in feed]
            run_nodes(nodes, feed, [f"{name}_copy" for name in feed])
        return feature.reference(xp, *inputs, **attributes)

    return call


def onnx(program):
    """A model cannot write its inputs, so it gives the last values of those that may be written."""
    held = [at for at, each in enumerate(program.inputs) if not each.differentiated]
    model = torch_targets.Model(lambda *inputs: (*program.run(*inputs), *(inputs[at].clone() for at in held)))
    exported = torch.onnx.export(model, **torch_targets.tracing(program), verbose=False).model_proto

    def run(*inputs):
        session = session_of(exported)
        feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        outputs = [*map(torch.from_numpy, session.run(None, feed))]
        for at in reversed(held):
            inputs[at].copy_(outputs.pop())
        return tuple(outputs)

    return program.but(run)


EXPORTS = replace(
    torch_targets.OPERATORS,
    name="onnx_export",
    transforms={"onnx": Transform(onnx, changes_values=False, keeps_order=False)},
    chains=[("onnx",)],
    quick_shares=(0.1, 0),
    sizes=(programs.SIZES,),
)
TARGETS = [
    Target("onnx_node", numpy_targets.xp, node, reference=reference_node),
    EXPORTS,
    replace(
        EXPORTS, name="onnx_direct", op=torch_targets.direct, constant=dlop.Constant, quick_shares=(0.05, 0)
    ),
]
