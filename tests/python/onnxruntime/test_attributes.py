"""A node's attributes in each form that ONNX has, and what only the model itself can show."""

import ml_dtypes
import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node

import dlop

X = np.float32([2, 3])
VECTOR = {"x": (np.float32, [2])}


def tensor(value, dtype=None):
    return numpy_helper.from_array(np.array(value, dtype))


def test_every_kind_of_attribute_as_a_tensor(run):
    (given,) = run(
        "bindings.attributes",
        **{"i": tensor(-(2**40)), "f": tensor([1 / 3]), "b": tensor(True), "s": tensor("é", object)},
        **{"d": tensor(onnx.TensorProto.BFLOAT16), "ints": tensor([1, 2, 3]), "floats": tensor([0.3], "f")},
        **{"bools": tensor([True, True]), "strs": tensor(["", "ab"], object)},
    )
    assert given.tolist() == [-(2**40), 1 / 3, 1, 2, 16, 6, 0.3, 2, 2]


@pytest.mark.parametrize("dtype", [*"bhilBHILefd", ml_dtypes.bfloat16])
def test_a_list_as_a_tensor_of_any_dtype(run, dtype):
    assert run("bindings.attributes", i=0, floats=tensor([1, 100], dtype))[0][6] == 101


def test_a_tensor_attribute_decides_a_shape(model, session):
    node = make_node("tiled_zeros", "x", "y", domain="authoring", times=tensor([3], np.int32))
    assert session(model([node], VECTOR)).get_outputs()[0].shape == [6]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"F": 10.0}, "it has no attribute 'F'; it takes i, f, b"),
        ({"scale": 10}, "it has no attribute 'scale'"),
        ({"key": 1}, "it has no attribute 'key'"),
        ({"floats": ["1.5"]}, "ONNX Runtime cannot pass 'floats' on as STRINGS"),
        ({"floats": [tensor(1.5)]}, "ONNX Runtime cannot pass 'floats' on as TENSORS"),
        ({"floats": tensor([[1.5]])}, "'floats' must be .* a tensor of rank 0 or 1"),
        ({"ints": tensor([1.5])}, "attribute 'ints' must be"),
        ({"f": tensor([1.5, 2])}, "attribute 'f' must be"),
    ],
)
def test_an_attribute_is_never_ignored(run, attributes, message):
    with pytest.raises(Exception, match=f"attributes: {message}"):
        run("bindings.attributes", i=0, **attributes)


def test_an_unknown_attribute_in_a_branch_of_a_file(model, basics, tmp_path):
    result = [helper.make_tensor_value_info("t", onnx.TensorProto.FLOAT, [2])]
    branch = helper.make_graph([make_node("square", "x", "t", domain="basics", power=3)], "b", [], result)
    nodes = [make_node("If", "c", "y", then_branch=branch, else_branch=branch)]
    onnx.save(model(nodes, VECTOR | {"c": (bool, [])}), tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    dlop.onnxruntime.register(basics, options)
    with pytest.raises(dlop.ArgumentError, match="square: it has no attribute 'power'; it takes none"):
        onnxruntime.InferenceSession(tmp_path / "model.onnx", sess_options=options)


@pytest.mark.parametrize("name", ["Alpha", "ALPHA"])
def test_the_bridge_alone_refuses_a_name_in_capitals(model, plugin, name):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("dlop.plugin.0", plugin("axpy").__file__)
    options.register_custom_ops_library(dlop.onnxruntime.bridge_path())
    graph = model([make_node("axpy", "xx", "y", domain="axpy", **{name: 10.0})], VECTOR)
    with pytest.raises(Exception, match=f"axpy: it has no attribute '{name}'; it takes 'alpha'"):
        onnxruntime.InferenceSession(graph.SerializeToString(), options)


def test_a_node_in_a_local_function(model, session):
    node = make_node("axpy", "aa", "b", domain="axpy")
    node.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    node.attribute[0].ref_attr_name = "by"
    imports = [helper.make_opsetid("axpy", 1)]
    graph = model([make_node("grow", "x", "t", domain="local", by=2.0), make_node("Neg", "t", "y")], VECTOR)
    graph.functions.append(helper.make_function("local", "grow", "a", "b", [node], imports, ["by"]))
    graph.opset_import.extend(imports)
    with pytest.raises(dlop.Error, match=r"axpy: .* local function 'grow'; .* onnx\.inliner\.inline_local"):
        session(graph)

    # Both ways out work.
    assert session(onnx.inliner.inline_local_functions(graph)).run(None, {"x": X})[0].tolist() == [-6, -9]
    graph.graph.value_info.append(helper.make_tensor_value_info("t", onnx.TensorProto.FLOAT, None))
    assert session(graph).run(None, {"x": X})[0].tolist() == [-6, -9]
