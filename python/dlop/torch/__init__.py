"""Plugins as PyTorch operators."""

from dlop.torch._constants import freeze
from dlop.torch._formula import standard_onnx_nodes
from dlop.torch._registry import register
from dlop.torch._substitute.model import report, substitute

__all__ = ["freeze", "register", "report", "standard_onnx_nodes", "substitute"]
