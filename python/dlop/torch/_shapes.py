"""Outputs without data, for fake and meta tensors. Sizes stay symbolic."""

import functools
import hashlib
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dlop import _native
from dlop._core import dtypes, errors
from dlop._core.shapes import _FIRST_SYMBOL
from dlop._variadic import spread
from dlop.library import Library
from dlop.torch import _onnx
from dlop.torch._primitive import LAYOUTS, MaybeTensor, Primitive
from dlop.torch._runtime import ArgumentError

Size = Any  # an int or a SymInt; or for a comparison, a bool or a SymBool
# By DlopDimOp, from 1.
_OPERATORS: tuple[Callable[[Size, Size], Size], ...] = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(torch.sym_min, torch.sym_max),
    *(operator.eq, operator.ne, operator.lt, operator.le),
)


def _number(size: Size) -> Size:
    return torch.sym_ite(size, 1, 0) if isinstance(size, bool | torch.SymBool) else size


def _example(size: Size) -> int | None:
    """The size in the call that is being traced, if that is known."""
    hint: int | None = size if isinstance(size, int) else size.node.hint
    return hint


def _data_dependent(bound: Size) -> Size:
    if isinstance(bound, int):
        return torch.library.get_ctx().new_dynamic_size(max=bound) if bound > 0 else 0
    size = torch.library.get_ctx().new_dynamic_size()
    torch._check(size <= bound)
    return size


def infer(
    primitive: Primitive, inputs: Sequence[MaybeTensor], shapes: Sequence[Any], extras: Sequence[Any]
) -> list[MaybeTensor]:
    """Empty outputs for inputs that are as `inputs` are, but have `shapes`."""
    index = primitive.form_index(inputs)
    form = primitive.forms[index]
    attributes = {
        attribute["name"]: value for attribute, value in zip(form["attributes"], extras, strict=False)
    }
    sizes: list[Size] = []  # by the symbol's number
    numbers: dict[object, int] = {}

    def symbolic(size: Size) -> int:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        if size.node.expr not in numbers:
            numbers[size.node.expr] = len(sizes)
            sizes.append(size)
        return _FIRST_SYMBOL + numbers[size.node.expr]

    def run(encode: Callable[[Size], Any]) -> Any:
        try:
            types = [
                None if tensor is None else (dtypes.name_of(tensor.dtype), [encode(size) for size in shape])
                for tensor, shape in zip(inputs, shapes, strict=True)
            ]
            return _native.infer(primitive.source._handle, index, types, len(sizes), attributes)
        except errors.ArgumentError as error:
            message = str(error).removeprefix(f"{primitive.name}: ")
            raise ArgumentError(f"{primitive.name}: {message}") from None

    # Numbers give a better message than a failed condition would.
    if all(_example(size) is not None for shape in shapes for size in shape or ()):
        run(_example)
    types, nodes, conditions = run(symbolic)

    def value(dim: int) -> Size:
        return dim if dim >= -(2**62) else sizes[dim - _FIRST_SYMBOL]

    for op, a, b in nodes:
        sizes.append(
            _OPERATORS[op - 1](_number(value(a)), _number(value(b))) if op else _data_dependent(value(a))
        )
    for condition in map(value, conditions):
        holds = condition if isinstance(condition, bool | torch.SymBool) else condition != 0
        torch._check(holds, lambda: f"{primitive.name}: the inputs' shapes do not fit {form['signature']}")

    device = next((tensor.device for tensor in inputs if tensor is not None), "cpu")
    unwanted = extras[-1] if primitive.takes_unwanted else 0
    outputs: list[MaybeTensor] = []
    for position, (kind, param) in enumerate(zip(types, spread(form["outputs"], len(types)), strict=True)):
        if kind is None or (param["optional"] and unwanted >> position & 1):
            outputs.append(None)
        else:
            shape = [_number(value(dim)) for dim in kind[1]]
            dtype, layout = dtypes.to_torch(kind[0]), LAYOUTS[param["format"]]
            outputs.append(torch.empty(shape, dtype=dtype, layout=layout, device=device))
    return outputs


def _key_compile_caches(lib: Library) -> None:
    """torch.compile's disk caches know an operator by its name, which outlives an edit to its signature."""
    if (config := sys.modules.get("torch._inductor.config")) is not None:
        config.unsafe_marked_cacheable_functions[f"dlop:{lib.__name__}"] = _fingerprint(lib)


@functools.cache
def _fingerprint(lib: Library) -> str:
    return hashlib.sha256(ascii([lib.__file__, *(op._forms for op in lib)]).encode()).hexdigest()


def fake(primitive: Primitive, *arguments: Any) -> Any:
    _key_compile_caches(primitive.source._library)
    inputs, extras = primitive.split(primitive.completed(arguments))
    shapes = [None if tensor is None else tensor.shape for tensor in inputs]
    outputs = infer(primitive, inputs, shapes, extras)
    _onnx.check_expressible(primitive, inputs, outputs)
    return primitive.result(outputs)
