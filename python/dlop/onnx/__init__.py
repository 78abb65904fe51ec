"""Rewrite ONNX models."""

_ADVICE = {
    "onnx": "pip install onnx onnx-ir",
    "onnx_ir": "pip install onnx-ir",
    "onnxruntime": "pip install onnxruntime, or one of its other builds such as onnxruntime-gpu",
}

try:
    from dlop.onnx._kv_cache.injector import KeyValueCacheInjector
    from dlop.onnx._refusal import UnsupportedModelError
    from dlop.onnx._substitute.substitution import substitute, substitute_file
except ModuleNotFoundError as error:
    if error.name not in _ADVICE:
        raise
    message = f"dlop.onnx needs '{error.name}': {_ADVICE[error.name]}"
    raise ModuleNotFoundError(message, name=error.name) from error

__all__ = ["KeyValueCacheInjector", "UnsupportedModelError", "substitute", "substitute_file"]
