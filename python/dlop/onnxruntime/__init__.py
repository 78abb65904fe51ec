"""Plugin ops as custom nodes of ONNX Runtime. A node's domain is its library's name, at version 1."""

from dlop.onnxruntime._session import bridge_path, register

__all__ = ["bridge_path", "register"]
