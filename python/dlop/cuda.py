"""Switches for calls on CUDA tensors. Each starts off, and holds for all threads."""

from dlop._core.settings import set_deterministic, set_nvtx, set_tf32

__all__ = ["set_deterministic", "set_nvtx", "set_tf32"]
