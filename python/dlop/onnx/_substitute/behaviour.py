"""What the search must know of ONNX's operators: which it may replace, and where they change branch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from dlop.onnx._operators import Array


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVES = names("""
    Cast CastLike Concat ConstantOfShape Dropout Expand Flatten Identity Pad Reshape Slice Split Squeeze
    Tile Transpose Unsqueeze
""")
LOSSES = frozenset({"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"})
_SMOOTH = names("""
    Acos Acosh Add And Asin Asinh Atan Atanh Attention AveragePool BatchNormalization Conv Cos Cosh CumSum
    Div Einsum Erf Exp Gather GatherElements Gelu Gemm GlobalAveragePool GroupNormalization
    InstanceNormalization LayerNormalization Log LogSoftmax LpNormalization MatMul Mean Mish Mul Neg Not Or
    Pow RMSNormalization Range Reciprocal ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum ReduceSumSquare RotaryEmbedding Sigmoid Sin Sinh Softmax Softplus Sqrt
    Sub Sum Swish Tan Tanh Trilu Where Xor
""")
COMPARISONS = frozenset({"Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min"})
"""These change branch where their inputs meet."""

Attributes = dict[str, Any]

THRESHOLDS: dict[str, Callable[[Attributes], list[float]]] = {
    **dict.fromkeys(
        ("Abs", "Celu", "Elu", "LeakyRelu", "PRelu", "ReduceL1", "Relu", "Selu", "Sign", "Softsign"),
        lambda _: [0.0],
    ),
    "HardSigmoid": lambda given: [(end - given["beta"]) / given["alpha"] for end in (0, 1) if given["alpha"]],
    "HardSwish": lambda _: [-3.0, 3.0],
    "Shrink": lambda given: [-given["lambd"], given["lambd"]],
    "ThresholdedRelu": lambda given: [given["alpha"]],
}
"""These change branch where their first input meets a number."""

KNOWN = MOVES | LOSSES | _SMOOTH | COMPARISONS | THRESHOLDS.keys()


def as_meant(number: Any) -> Any:
    """An f32 as the shortest decimal that rounds to it, as the bridge reads one. Others stay as they are."""
    return float(str(number)) if isinstance(number, np.float32) else number.item()


def attributes_of(node: ir.Node, opset: int) -> Attributes:
    """The numbers and strings among them, with the defaults."""
    given = _defaults(node.op_type, opset) | dict(node.attributes)
    found: Attributes = {}
    for name, attribute in given.items():
        if attribute.type == ir.AttributeType.FLOAT:
            found[name] = as_meant(np.float32(attribute.value))
        elif attribute.type in (ir.AttributeType.INT, ir.AttributeType.STRING):
            found[name] = attribute.value
        elif attribute.type == ir.AttributeType.INTS:
            found[name] = tuple(attribute.value)
        elif attribute.type == ir.AttributeType.TENSOR:
            found[name] = as_meant(attribute.value.numpy().ravel()[0])
    return found


@functools.cache
def _defaults(op_type: str, opset: int) -> dict[str, ir.Attr]:
    declared = onnx.defs.get_schema(op_type, opset).attributes.items()
    return {
        name: ir.serde.deserialize_attribute(each.default_value)
        for name, each in declared
        if each.default_value.type
    }


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _gelu(given: Attributes, x: Array) -> Array:
    if given["approximate"] == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))
    return np.asarray(x / 2 * (1 + _erf(x / math.sqrt(2))))


def _norm(centres: bool, given: Attributes, x: Array, scale: Array, bias: Array | None = None) -> Array:
    axes = tuple(range(given["axis"] % x.ndim, x.ndim))
    x = x - x.mean(axes, keepdims=True) if centres else x
    scaled = x / np.sqrt((x * x).mean(axes, keepdims=True) + given["epsilon"]) * scale
    return np.asarray(scaled if bias is None else scaled + bias)


IN_F64: dict[str, Callable[..., Array]] = {
    "Erf": lambda _, x: _erf(x),
    "Gelu": _gelu,
    "LayerNormalization": functools.partial(_norm, True),
    "RMSNormalization": functools.partial(_norm, False),
    "Sigmoid": lambda _, x: 1 / (1 + np.exp(-x)),
}
"""Neither ONNX Runtime nor onnx's own evaluator gives these the full precision of f64."""
