"""The ops of the built-in modules, and their backwards, in PyTorch's own functions.

They run wherever a fused step cannot, so every mode, transform, tensor subclass, dtype and device works as it
does with torch.nn. Parameters are those of the standard op of the same name.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dlop.nn._steps.precision import uses_fp8
from dlop.nn._steps.stage import STANDARD, Stage
from dlop.torch._direct import call

_STANDARD_ADDRESS = str(STANDARD.__address__)
_gelu_tanh = partial(F.gelu, approximate="tanh")


def _takes_fp8(tensor: Tensor) -> bool:
    """Another subclass, such as a quantised weight, may know only PyTorch's own functions."""
    is_known = type(tensor) in (Tensor, torch.nn.Parameter) or type(tensor).__name__ in (
        "DTensor",
        "FakeTensor",
    )
    return (
        is_known and not tensor.is_nested and tensor.dtype in (torch.float16, torch.bfloat16, torch.float32)
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if uses_fp8() and _takes_fp8(x) and _takes_fp8(weight):
        return call(_STANDARD_ADDRESS, "linear_fp8", x, weight, bias)
    return F.linear(x, weight, bias)


def _bias(x: Tensor, bias: Tensor) -> Tensor:
    autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return x + (bias.to(x.dtype) if autocast else bias)


def _gated(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, value = torch.split(x, [x.shape[-1] // 2] * 2, -1)
    return activation(gate) * value


def _dropout(x: Tensor, p: float, key: Tensor | None) -> Tensor:
    """With a key it drops what a fused step does, so that a checkpoint may run once in each way."""
    if key is None:
        return F.dropout(x, p)
    (mask,) = Stage("dropout", (("p", p),)).call("dropout", [torch.ones(x.shape, device=x.device)], key, 0)
    return torch.where(mask != 0, x * (1 / (1 - p) if p < 1 else 0), 0)


_FORWARD: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "bias": _bias,
    "layer_norm": lambda x, weight, bias, normalized_shape, eps: F.layer_norm(
        x, normalized_shape, weight, bias, eps
    ),
    "rms_norm": lambda x, weight, normalized_shape, eps: F.rms_norm(x, normalized_shape, weight, eps),
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": F.silu,
    "geglu": partial(_gated, F.gelu),
    "geglu_tanh": partial(_gated, _gelu_tanh),
    "swiglu": partial(_gated, F.silu),
    "scale": lambda x, scale: x * scale,
    "reshape": lambda x, shape: x.reshape(shape),
    "make_extra_output": lambda x: (x, x),
    "add": lambda x, other: x + other,
    "add_in_place": lambda x, other: other.add_(x),
}


def forward(stage: Stage, tensors: Sequence[Any], key: Tensor | None) -> Sequence[Any]:
    """The stage's outputs. A plugin's op has no body, and runs as its PyTorch operator."""
    inputs, attributes = stage.take(tensors[0], list(tensors[1:])), dict(stage.attributes)
    if stage.library and key is not None:
        params = stage.find()._forms[0]["outputs"]
        return [
            each
            for each, param in zip(stage.call(stage.op, inputs, key, 0), params, strict=True)
            if not param["saved"]
        ]
    if stage.library:
        result = call(stage.library, stage.op, *inputs, **attributes)
    elif stage.op == "dropout":
        result = _dropout(inputs[0], attributes["p"], key)
    else:
        result = _FORWARD[stage.op](*inputs, **attributes)
    return [result[at] for at in range(1 + stage.extra_outputs)] if stage.extra_outputs else [result]


def _linear_backward(needed: Sequence[bool], grad_y: Tensor, x: Tensor, weight: Tensor) -> Any:
    rows = math.prod(x.shape[:-1])
    grad_weight = grad_y.reshape(rows, len(weight)).t() @ x.reshape(rows, x.shape[-1]) if needed[1] else None
    return grad_y @ weight if needed[0] else None, grad_weight, grad_y


def _norm_backward(
    centred: bool, grad_y: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor, **attributes: Any
) -> Any:
    """It computes the statistics again, since a second derivative must see how they depend on `x`."""
    dims = tuple(range(x.dim() - len(attributes["normalized_shape"]), x.dim()))
    x, grad_y = x.to(statistics.dtype), grad_y.to(statistics.dtype)

    def centre(tensor: Tensor) -> Tensor:
        return tensor - tensor.mean(dims, keepdim=True) if centred else tensor

    x = centre(x)
    scale = (x.square().mean(dims, keepdim=True) + attributes["eps"]).rsqrt()
    normal, weighted = x * scale, grad_y if weight is None else grad_y * weight
    grad_x = (centre(weighted) - normal * (weighted * normal).mean(dims, keepdim=True)) * scale
    return (grad_x, grad_y * normal, grad_y)[: 2 + centred]


def _gelu_backward(x: Tensor, grad_y: Tensor, approximate: str = "none") -> Any:
    return torch.ops.aten.gelu_backward(grad_y, x, approximate=approximate)


def _silu_backward(x: Tensor, grad_y: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return grad_y * sigmoid * (1 + x * (1 - sigmoid))


def _gated_backward(activation: str, grad_y: Tensor, x: Tensor) -> Tensor:
    gate, value = x.tensor_split(2, -1)
    return torch.cat([_BACKWARD[activation](gate, grad_y * value), grad_y * _FORWARD[activation](gate)], -1)


# A gradient may be larger than its input, or of a wider dtype. The caller sums and rounds it.
_BACKWARD: dict[str, Callable[..., Any]] = {
    "bias": lambda grad_y: (grad_y, grad_y),
    "layer_norm": partial(_norm_backward, True),
    "rms_norm": partial(_norm_backward, False),
    "relu": lambda y, grad_y: torch.ops.aten.threshold_backward(grad_y, y, 0),
    "gelu": _gelu_backward,
    "gelu_tanh": partial(_gelu_backward, approximate="tanh"),
    "silu": _silu_backward,
    "geglu": partial(_gated_backward, "gelu"),
    "geglu_tanh": partial(_gated_backward, "gelu_tanh"),
    "swiglu": partial(_gated_backward, "silu"),
    "scale": lambda grad_y, scale: grad_y * scale,
    "cast": lambda grad_y, source, target: grad_y,
    "reshape": lambda grad_y, x, shape: grad_y.reshape(x.shape),
    "make_extra_output": lambda grad_y, grad_extra: grad_y + grad_extra,
    "add": lambda grad_y: (grad_y, grad_y),
    "add_in_place": lambda grad_y: (grad_y, grad_y),
}


def backward(stage: Stage, inputs: Sequence[Any], key: Tensor | None, needed: Sequence[bool]) -> Any:
    """The outputs of the stage's backward, or None if that has no body."""
    attributes = dict(stage.attributes)
    if stage.is_built_in("linear"):
        return _linear_backward(needed, *inputs)
    if stage.is_built_in("dropout"):
        return (_dropout(inputs[0], attributes["p"], key),)
    if not stage.is_built_in(*_BACKWARD):
        return None
    result = _BACKWARD[stage.op](*inputs, **attributes)
    return result if isinstance(result, tuple) else (result,)
