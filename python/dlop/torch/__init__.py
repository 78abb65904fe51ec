"""Plugins as PyTorch operators."""

from dlop.torch._registry import register

__all__ = ["register"]
