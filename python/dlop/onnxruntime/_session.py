"""Names a plugin in a session's options, for the native bridge to load."""

import itertools
import os
from typing import Any

from dlop import _bridges
from dlop._core.errors import ArgumentError, Error
from dlop.library import Library


def bridge_path() -> str:
    """The custom-op library that a program with no Python gives to ONNX Runtime."""
    return _bridges.native_path("onnxruntime", "ONNX Runtime's headers")


def _entry(options: Any, key: str) -> bytes | None:
    try:
        return str(options.get_session_config_entry(key)).encode()
    except UnicodeDecodeError as error:  # a path need not be UTF-8
        return error.object
    except RuntimeError:
        return None


def register(lib: Library, session_options: Any) -> None:
    """Let the sessions made from `session_options` run the library's ops. A repeat changes nothing."""
    _bridges.checked_library(lib)
    if not hasattr(session_options, "register_custom_ops_library"):
        raise ArgumentError(
            "register: 'session_options' must be an onnxruntime.SessionOptions; got "
            + type(session_options).__name__
        )
    bridge, path = bridge_path(), os.fsencode(lib.__file__)
    holder = _entry(session_options, f"dlop.domain.{lib.__name__}")
    if holder == path:
        return
    if holder is not None:
        raise ArgumentError(
            f"register: 'session_options' already has the domain '{lib.__name__}', from "
            f"{os.fsdecode(holder)!r}; make new options"
        )
    if session_options.intra_op_num_threads > 0 and _entry(session_options, "dlop.threads") is None:
        session_options.add_session_config_entry("dlop.threads", str(session_options.intra_op_num_threads))
    keys = (f"dlop.plugin.{number}" for number in itertools.count())
    session_options.add_session_config_entry(
        next(k for k in keys if _entry(session_options, k) is None), path
    )
    try:
        session_options.register_custom_ops_library(bridge)
    except Exception as error:
        raise Error(f"register: {error}") from error
