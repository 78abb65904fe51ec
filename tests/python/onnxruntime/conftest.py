import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import dlop


@pytest.fixture(scope="session")
def model():
    """A serialised graph. `inputs` maps names to (dtype, shape), and the outputs' types are left to infer."""

    def make(nodes, inputs, outputs=("y",), constants=None):
        graph = helper.make_graph(
            nodes,
            "test",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
                for name, (dtype, shape) in inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(value, name) for name, value in (constants or {}).items()],
        )
        domains = [
            helper.make_opsetid(domain, 1) for domain in sorted({node.domain for node in nodes} - {""})
        ]
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20), *domains], ir_version=10)

    return make


@pytest.fixture(scope="session")
def session(plugin):
    """A session for a model, with the plugin for each of its domains."""

    def make(model, threads=1, providers=("CPUExecutionProvider",)):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        for domain in {each.domain for each in model.opset_import} - {"", "local"}:
            dlop.onnxruntime.register(plugin(domain), options)
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)

    return make


@pytest.fixture(scope="session")
def run(model, session):
    """Runs "library.op" as the one node of a graph. None leaves an input out."""

    def run_node(name, *arrays, outputs=("y",), **attributes):
        names = ["" if array is None else f"x{i}" for i, array in enumerate(arrays)]
        feed = {name: np.asarray(array) for name, array in zip(names, arrays, strict=True) if name}
        domain, op = name.split(".")
        node = helper.make_node(op, names, outputs, domain=domain, **attributes)
        inputs = {name: (array.dtype, array.shape) for name, array in feed.items()}
        return session(model([node], inputs, [name for name in outputs if name])).run(None, feed)

    return run_node
