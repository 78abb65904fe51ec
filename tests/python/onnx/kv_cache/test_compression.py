import copy

import numpy as np
import onnx
import pytest
from kv_cache.exports import exported
from kv_cache.graphs import integer_attention
from kv_cache.oracle import assert_cached_well, cache_types, inject, largest_error
from kv_cache.quantizers import quantized
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType

from dlop.onnx import UnsupportedModelError

GPT2 = ("gpt2", "tracer", "eager", "f32", "mask")
LLAMA = ("llama", "tracer", "sdpa", "f32", "mask+positions")


def pruned(model):
    model = copy.deepcopy(model)
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 2:
            array = numpy_helper.to_array(tensor)
            tensor.raw_data = np.where(np.abs(array) > np.quantile(np.abs(array), 0.7), array, -0.0).tobytes()
    return model


def test_pruned_weights():
    assert_cached_well(pruned(exported(*LLAMA)))


def test_pruned_weights_stored_as_sparse_tensors():
    dense = pruned(exported(*LLAMA))
    model = copy.deepcopy(dense)
    for tensor in [tensor for tensor in model.graph.initializer if len(tensor.dims) == 2]:
        flat = numpy_helper.to_array(tensor).ravel()
        parts = (
            numpy_helper.from_array(flat[flat != 0], tensor.name),
            numpy_helper.from_array(flat.nonzero()[0]),
        )
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, tensor.dims))
        model.graph.initializer.remove(tensor)
    cached = inject(model)
    onnx.checker.check_model(cached)
    assert sorted(map(str, cached.graph.sparse_initializer)) == sorted(
        map(str, model.graph.sparse_initializer)
    )
    assert largest_error(dense, cached) < 1e-5


@pytest.mark.parametrize(("case", "heads"), [(GPT2, 4), (("llama", *GPT2[1:]), 2)])
@pytest.mark.parametrize("scheme", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("operators", "kind"), [(["MatMul"], "Int8"), (None, "UInt8")])
def test_static_quantization_gets_an_exact_8_bit_cache(case, heads, scheme, operators, kind):
    model = quantized(pruned(exported(*case)), scheme, operators, activation_type=QuantType[f"Q{kind}"])
    cached = assert_cached_well(model, optimize=False)
    assert cache_types(cached) == {(getattr(TensorProto, kind.upper()), heads, 8)}
    assert largest_error(model, cached) < 0.1


@pytest.mark.filterwarnings("ignore:invalid value encountered")
@pytest.mark.parametrize("scheme", ["QDQ", "QOperator"])
def test_a_mask_of_infinities_that_quantising_has_destroyed(scheme):
    with pytest.raises(UnsupportedModelError, match=r"has an infinite scale.* quantise only MatMul"):
        inject(quantized(exported(*LLAMA), scheme, None))


def test_a_quantised_bias_that_counts_from_the_last_token():
    """A softmax ignores that it moves with the length, but not that it is then rounded and clipped anew."""
    mpt = exported("mpt", "tracer", "eager", "f32", "mask")
    assert_cached_well(quantized(mpt, "QDQ"), tolerance=0.02, optimize=False)
    with pytest.raises(UnsupportedModelError, match=r"\(QuantizeLinear\), whose values for a token change"):
        inject(quantized(mpt, "QDQ", None))


@pytest.mark.parametrize("bias", [False, True])
def test_matmul_integer_with_fixed_scales(bias):
    cached = assert_cached_well(integer_attention(bias), tolerance=1e-6)
    assert cache_types(cached) == {(TensorProto.UINT8, 4, 8)}
