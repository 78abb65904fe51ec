"""PyTorch modules that a `Sequential` fuses, in both the forward and the backward pass."""

from dlop.nn._modules.branches import Add, AddInPlace, MakeExtraOutput
from dlop.nn._modules.layers import Bias, LayerNorm, Linear, RMSNorm
from dlop.nn._modules.op import Op
from dlop.nn._modules.pointwise import GEGLU, GELU, ConstantScale, Dropout, ReLU, Reshape, SiLU, SwiGLU
from dlop.nn._modules.sequential import Sequential
from dlop.nn._steps.precision import fp8

__all__ = [
    "GEGLU",
    "GELU",
    "Add",
    "AddInPlace",
    "Bias",
    "ConstantScale",
    "Dropout",
    "LayerNorm",
    "Linear",
    "MakeExtraOutput",
    "Op",
    "RMSNorm",
    "ReLU",
    "Reshape",
    "Sequential",
    "SiLU",
    "SwiGLU",
    "fp8",
]

# Pickles name a class by this, so that the files behind it are free to change.
for _name in __all__:
    globals()[_name].__module__ = __name__
