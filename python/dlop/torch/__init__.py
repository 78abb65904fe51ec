"""Plugins as PyTorch operators."""

from dlop.torch._constants import freeze
from dlop.torch._formula import standard_onnx_nodes
from dlop.torch._registry import register

__all__ = ["freeze", "register", "standard_onnx_nodes"]
