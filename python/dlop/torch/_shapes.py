"""Calls without data: outputs for fake and meta tensors, and a call's axes. Sizes stay symbolic."""

import contextlib
import functools
import hashlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.compiler.config

from dlop._core import dtypes, errors, rules, shapes
from dlop._core.shapes import Size, Type
from dlop._library import Library
from dlop.torch._primitive import LAYOUTS, MaybeTensor, Primitive, is_changing
from dlop.torch._runtime import ArgumentError

Shapes = Sequence[Sequence[Size] | None]


def example_of(size: Size) -> int | None:
    """A symbolic size's value in the call that is being traced, unless it depends on the data."""
    return size if isinstance(size, int) else size.node.hint


def number(size: Size) -> Size:
    return torch.sym_ite(size, 1, 0) if isinstance(size, bool | torch.SymBool) else size


class SymInts(shapes.Algebra):
    checks_conditions = True

    def __init__(self, complaint: str) -> None:
        self._complaint = complaint

    def identify(self, size: Size) -> Hashable:
        spelling = str(size)
        return int(spelling) if spelling.isdigit() else spelling

    def combine(self, operation: str, a: Size, b: Size) -> Size:
        if operation in ("min", "max"):
            return getattr(torch, f"sym_{operation}")(number(a), number(b))
        return super().combine(operation, number(a), number(b))

    def data_dependent(self, bound: Size) -> Size:
        if isinstance(bound, int):
            return torch.library.get_ctx().new_dynamic_size(max=bound) if bound > 0 else 0
        size = torch.library.get_ctx().new_dynamic_size()
        self.require(size <= bound)
        return size

    def require(self, condition: Size) -> None:
        holds, complaint = (
            condition if isinstance(condition, bool | torch.SymBool) else condition != 0,
            self._complaint,
        )
        torch._check(holds, lambda: complaint)


def shapes_of(inputs: Sequence[MaybeTensor]) -> Shapes:
    return [None if tensor is None else tensor.shape for tensor in inputs]


@contextlib.contextmanager
def described(
    primitive: Primitive,
    inputs: Sequence[MaybeTensor],
    sizes: Shapes,
    extras: Sequence[Any],
    algebra_of: type[SymInts] = SymInts,
) -> Iterator[tuple[object, int, list[Type], dict[str, Any], Any]]:
    """A call as the core takes it. A refusal becomes a RuntimeError too."""
    form = primitive.form_index(inputs)
    own = primitive.forms[form]
    attributes = {
        each["name"]: shapes.Changing(None if each["type"] == "float" else value)
        if is_changing(value)
        else value
        for each, value in zip(own["attributes"], extras, strict=False)
    }
    algebra = algebra_of(f"{primitive.name}: the inputs' shapes do not fit {own['signature']}")
    try:
        types: list[Type] = [
            None if tensor is None or shape is None else (dtypes.name_of(tensor.dtype), shape)
            for tensor, shape in zip(inputs, sizes, strict=True)
        ]
        yield primitive.handle, form, types, attributes, algebra
    except errors.ArgumentError as error:
        message = str(error).removeprefix(f"{primitive.name}: ")
        raise ArgumentError(f"{primitive.name}: {message}") from None


def axes(
    primitive: Primitive,
    inputs: Sequence[MaybeTensor],
    sizes: Shapes,
    extras: Sequence[Any],
    mapped: Sequence[bool] = (),
) -> rules.Axes:
    """For inputs that are as `inputs` are, but have `sizes`."""
    with described(primitive, inputs, sizes, extras) as call:
        return rules.axes(*call, mapped)


def _orders(
    primitive: Primitive, inputs: Sequence[MaybeTensor], sizes: Shapes, outputs: Sequence[Sequence[Size]]
) -> list[list[int]]:
    """The rule needs only to compare numbers, so examples serve for symbolic ones."""
    layouts = [
        (shape, tensor.stride()[tensor.dim() - len(shape) :])
        if tensor is not None and shape is not None and tensor.layout == torch.strided
        else None
        for tensor, shape in zip(inputs, sizes, strict=True)
    ]
    lists = [*outputs, *(part for layout in layouts for part in layout or ())]
    is_known = all(example_of(size) is not None for each in lists for size in each)

    def plain(values: Sequence[Size]) -> list[Any]:
        if is_known:
            return [*map(example_of, values)]
        # Any size above 1 keeps the order of a tensor's strides, if it stands for every symbol.
        exprs = [size if isinstance(size, int) else size.node.expr for size in values]
        return [x if isinstance(x, int) else int(x.subs(dict.fromkeys(x.free_symbols, 7))) for x in exprs]

    given = [layout and (plain(layout[0]), plain(layout[1])) for layout in layouts]
    return rules.output_orders(primitive.handle, primitive.form_index(inputs), given, [*map(plain, outputs)])


def infer(
    primitive: Primitive, inputs: Sequence[MaybeTensor], sizes: Shapes, extras: Sequence[Any]
) -> list[MaybeTensor]:
    """Empty outputs for inputs that are as `inputs` are, but have `sizes`."""
    # Numbers give a better message than a failed condition would.
    examples = [shape and [example_of(size) for size in shape] for shape in sizes]
    if all(size is not None for shape in examples for size in shape or ()):
        axes(
            primitive,
            inputs,
            examples,
            [example_of(each) or each if isinstance(each, torch.SymInt) else each for each in extras],
        )
    with described(primitive, inputs, sizes, extras) as call:
        types = shapes.infer(*call)

    device = next((tensor.device for tensor in inputs if tensor is not None), "cpu")
    unwanted = extras[-1] if primitive.takes_unwanted else 0
    places = primitive.places(inputs, types)[1]
    wanted = [[*map(number, kind[1])] if kind else [] for kind in types]
    orders = _orders(primitive, inputs, sizes, wanted)
    outputs: list[MaybeTensor] = []
    for kind, shape, order, index in zip(types, wanted, orders, places.indices, strict=True):
        param = places.declared[index]
        if kind is None or (param["optional"] and unwanted >> index & 1):
            outputs.append(None)
            continue
        made = {"dtype": dtypes.to_torch(kind[0]), "layout": LAYOUTS[param["format"]], "device": device}
        make = (
            torch.empty
            if order == sorted(order)
            else functools.partial(torch.empty_permuted, physical_layout=order)
        )
        outputs.append(make(shape, **made))
    return outputs


@functools.cache
def fingerprint(lib: Library) -> str:
    digest = hashlib.sha256(ascii([lib.__file__, *(op._forms for op in lib)]).encode())
    return f";dlop:{digest.hexdigest()[:32]}"


def _key_compile_caches(lib: Library) -> None:
    """torch.compile's disk caches know an operator by its name, which outlives an edit to its signature."""
    if (mark := fingerprint(lib)) not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += mark


def fake(primitive: Primitive, *arguments: Any) -> Any:
    _key_compile_caches(primitive.source._library)
    inputs, extras = primitive.split(primitive.completed(arguments))
    outputs = infer(primitive, inputs, shapes_of(inputs), extras)
    return primitive.result(inputs, outputs)
