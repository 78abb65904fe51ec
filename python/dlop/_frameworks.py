"""Tells the core of the frameworks that direct calls may meet, without importing any before its user has."""

import sys
from types import ModuleType

from dlop._core import frameworks


def _torch_is_tracing() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def _load_torch() -> ModuleType:
    import dlop.torch._hooks as hooks

    return hooks


frameworks.by_name["torch"] = frameworks.Framework(_torch_is_tracing, _load_torch)
