"""Names a plugin in a session's options, for the native bridge to load."""

import itertools
import os
from typing import Any

from dlop import _bridges
from dlop._core.errors import ArgumentError, Error
from dlop.library import Library
from dlop.onnxruntime import _model

_by_path: dict[bytes, Library] = {}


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


def _plugins(options: Any) -> list[bytes]:
    paths = (_entry(options, f"dlop.plugin.{number}") for number in itertools.count())
    return list(iter(paths.__next__, None))


def _ops_of(options: Any) -> _model.Ops:
    paths = _plugins(options) if hasattr(options, "get_session_config_entry") else []
    libraries = [_by_path[path] for path in paths if path in _by_path]
    aliases = [(_entry(options, f"dlop.alias.{lib.__name__}") or b"").decode() for lib in libraries]
    return {
        (domain, op.__name__ + suffix): op
        for lib, alias in zip(libraries, aliases, strict=True)
        for domain in (lib.__name__, alias or lib.__name__)
        for op in lib
        for suffix in ("", ".changing")
    }


def register(lib: Library, session_options: Any) -> None:
    """Let sessions made from `session_options` run the library's ops. Registering again is harmless."""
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
    session_options.add_session_config_entry(f"dlop.plugin.{len(_plugins(session_options))}", path)
    try:
        session_options.register_custom_ops_library(bridge)
    except Exception as error:
        raise Error(f"register: {error}") from error
    _by_path[path] = lib
    _model.check_sessions(_ops_of)
