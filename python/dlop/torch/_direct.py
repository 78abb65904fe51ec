"""`lib.op(...)` by way of its PyTorch operator. torch.compile traces `call`, so that is plain Python."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import dlpack

from dlop import _library
from dlop._core import dtypes, errors, random, sparse
from dlop._core.constant import Constant
from dlop.torch._primitive import signed
from dlop.torch._private import run_while_tracing
from dlop.torch._registry import Registration, registration_of
from dlop.torch._runtime import ArgumentError

# An operator's namespace and name, and the name and type of each parameter.
_Route = tuple[str, str, tuple[str, ...], tuple[str, ...]]
_NEED_NO_CONVERSION = (torch.Tensor, int, float)


@functools.cache
def _describe(registration: Registration, name: str) -> _Route:
    form = registration.library[name]._forms[0]
    types = {param["name"]: "tensor[]" if param["variadic"] else "tensor" for param in form["inputs"]}
    types |= {
        attribute["name"]: attribute["type"] + "?" * attribute["optional"] for attribute in form["attributes"]
    }
    return registration.namespace, registration.names[name], tuple(types), tuple(types.values())


@run_while_tracing
def _find(address: str, name: str) -> _Route:
    return _describe(registration_of(_library.by_address[int(address)]), name)


@run_while_tracing
def _dtype_name(dtype: object) -> str:
    return dtypes.LONG_NAMES[dtypes.name_of(dtype)]


def _signed_key(key: Sequence[int]) -> list[int]:
    words = key if torch.compiler.is_dynamo_compiling() else random.checked_key(key)
    return [signed(word) for word in words]


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Constant):
        private = value._array
        return torch.from_numpy(private) if isinstance(private, np.ndarray) else _tensor(private)
    if isinstance(value, sparse.RowSparse):
        tensor: torch.Tensor = value.to_torch()
        return tensor
    if isinstance(value, (np.ndarray, np.generic)):
        return torch.from_numpy(np.require(np.asarray(value), requirements=["C", "W"]))
    if hasattr(value, "__dlpack__"):
        return dlpack.from_dlpack(value)
    shape, parts = sparse.split(value)
    values, indices, indptr = map(_tensor, parts)
    return torch.sparse_csr_tensor(indptr, indices, values, shape, check_invariants=False)


def _convert(value: Any, kind: str) -> Any:
    if kind == "tensor":
        return _tensor(value)
    if kind == "tensor[]":
        if not isinstance(value, list | tuple):
            raise errors.ArgumentError(f"must be a list of arrays; got {type(value).__name__}")
        return [_tensor(item) for item in value]
    if kind == "dtype":
        return value if isinstance(value, torch.dtype) else getattr(torch, _dtype_name(value))
    if kind == "key":
        return _signed_key(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist() if value.ndim else value.item()  # torch.compile traces only this for a float
    return value


def _flatten(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in _flatten(item)]
    return [result]


def _deliver(name: str, result: Any, out: Any) -> Any:
    """The operators have no `out`, so the results are copied there, once all are known to fit."""
    results, targets = _flatten(result), _flatten(out)
    if len(results) != len(targets):
        raise ArgumentError(f"{name}: 'out' must have {len(results)} arrays; got {len(targets)}")
    pairs = [(made, target) for made, target in zip(results, targets, strict=True) if target is not None]
    for made, target in pairs:
        if (
            made is None
            or not isinstance(target, torch.Tensor)
            or (made.shape, made.dtype) != (target.shape, target.dtype)
        ):
            wanted = "None" if made is None else f"a {made.dtype} tensor of shape {list(made.shape)}"
            raise ArgumentError(f"{name}: 'out' must be {wanted}")
        if torch.is_grad_enabled() and (made.requires_grad or target.requires_grad):
            raise ArgumentError(
                f"{name}: 'out' cannot be used when an argument requires grad; leave it out, or detach"
            )
    for made, target in pairs:
        try:
            target.copy_(made)
        except RuntimeError as error:
            raise ArgumentError(f"{name}: 'out' cannot be written: {error}") from None
    if isinstance(result, tuple):
        return tuple(made if target is None else target for made, target in zip(result, out, strict=True))
    return out[0] if isinstance(out, tuple) else out


def _convert_all(name: str, route: _Route, arguments: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    _, _, names, types = route
    if len(arguments) > len(names):
        raise ArgumentError(f"{name}: takes at most {len(names)} positional arguments; got {len(arguments)}")
    kinds = {**dict(zip(names, types, strict=True)), "key": "key"}
    values = {}
    for parameter, value in dict(**dict(zip(names, arguments, strict=False)), **named).items():
        try:
            kind = kinds.get(parameter, "")
            if value is not None:
                values[parameter] = _convert(value, kind.removesuffix("?"))
            elif kind.endswith("?"):
                values[parameter] = None
        except errors.ArgumentError as error:
            raise ArgumentError(f"{name}: '{parameter}' {error}") from None
    return values


def call(address: str, name: str, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
    route = namespace, operator_name, _, _ = _find(address, name)
    operator = getattr(getattr(torch.ops, namespace), operator_name).default
    for value in (*arguments, *named.values()):
        if not isinstance(value, _NEED_NO_CONVERSION):
            arguments, named = (), _convert_all(name, route, arguments, named)
            break
    try:
        if out is not None:
            # As with PyTorch's own operators, `out` turns autocast off.
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                return _deliver(name, operator(*arguments, **named), out)
        result = operator(*arguments, **named)
    except RuntimeError as error:
        if not str(error).startswith(f"{namespace}::{operator_name}()"):
            raise
        raise ArgumentError(f"{name}: {error}") from None  # the arguments did not fit the schema
    if isinstance(result, torch.Tensor) and result.is_sparse and not result.requires_grad:
        return sparse.RowSparse.from_torch(result)
    return result
