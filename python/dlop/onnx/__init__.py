"""Rewrite ONNX models."""

from dlop.onnx._injector import KeyValueCacheInjector
from dlop.onnx._refusal import UnsupportedModelError

__all__ = ["KeyValueCacheInjector", "UnsupportedModelError"]
