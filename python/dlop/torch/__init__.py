"""Plugins as PyTorch operators."""

from dlop.torch._constants import freeze
from dlop.torch._registry import register

__all__ = ["freeze", "register"]
