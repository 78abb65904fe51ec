"""How a model that cannot take a cache is turned down."""

import onnx_ir as ir

from dlop.onnx._refusal import UnsupportedModelError, describe


def refusal(cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"cannot inject a KV cache: {cause}")


def mixing(node: ir.Node, how: str = "works along the sequence axis") -> UnsupportedModelError:
    return refusal(f"the model mixes tokens outside attention: {describe(node)} {how}")
