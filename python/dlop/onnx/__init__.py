"""Rewrite ONNX models."""

from dlop.onnx._kv_cache.injector import KeyValueCacheInjector
from dlop.onnx._kv_cache.refusal import UnsupportedModelError

__all__ = ["KeyValueCacheInjector", "UnsupportedModelError"]
