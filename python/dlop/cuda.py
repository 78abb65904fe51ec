"""Settings for calls on CUDA tensors. Each is off by default, and applies to all threads."""

from dlop._core.settings import set_deterministic, set_nvtx, set_tf32

__all__ = ["set_deterministic", "set_nvtx", "set_tf32"]
