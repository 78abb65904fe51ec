"""The calls of an op whose shapes and dtypes fit a region's, and the attributes that are worth trying."""

import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dlop._core import rules, shapes
from dlop._core.errors import Error
from dlop._core.op import Op
from dlop._substitute.adapter import Array, Call, Operand, Reshape, Rows, Step, Total, Transpose
from dlop._substitute.graph import Region, Sizes, Value, Window

if TYPE_CHECKING:
    from dlop._native import Attribute, Param

Shape = tuple[int, ...]
Inputs = tuple[Operand | None, ...]
_WIDTHS = {"f16": 16, "bf16": 16, "f32": 32, "f64": 64}
_MOST_SETTINGS = 256


def stepped(array: Array, steps: Sequence[Step], inputs: Sequence[Array], taken: Sequence[Any]) -> Array:
    """What the steps mean. `inputs` are the region's, and `taken` the op's."""
    for step in steps:
        match step:
            case Window(axis, start, stop):
                array = array[(slice(None),) * axis + (slice(start, stop),)]
            case Rows(rank):
                array = array.reshape(_rows(array.shape, rank))
            case Transpose():
                array = array.T
            case Reshape(shape):
                array = array.reshape([n if isinstance(n, int) else inputs[n[0]].shape[n[1]] for n in shape])
            case Total(mean, labels, ignored):
                kept = array if labels is None else array[taken[labels] != ignored]
                array = np.asarray(kept.sum() / np.float64(kept.size if mean else 1))
    return array


def _rows(shape: Shape, rank: int) -> Shape:
    extra = len(shape) - rank
    if extra <= 0:
        return (1,) * -extra + shape
    return (math.prod(shape[: extra + 1]), *shape[extra + 1 :]) if rank else ()


def shape_after(shape: Shape, steps: Sequence[Step]) -> Shape:
    for step in steps:
        if isinstance(step, Window):
            length = len(range(shape[step.axis])[step.start : step.stop])
            shape = (*shape[: step.axis], length, *shape[step.axis + 1 :])
        else:
            shape = _rows(shape, step.rank) if isinstance(step, Rows) else shape[::-1]
    return shape


def output_types(
    op: Op, inputs: Inputs, attributes: dict[str, Any], given: Sequence[Shape]
) -> list[Any] | None:
    """The dtype and shape of each output that is shown, or None if the op refuses such inputs."""
    types: list[shapes.Type] = [
        each and (each.dtype, shape_after(given[each.at], each.steps)) for each in inputs
    ]
    open_ones = {each["name"]: shapes.Changing() for each in op._forms[0]["attributes"]}
    try:
        found = shapes.infer(op._handle, 0, types, open_ones | attributes, shapes.Algebra())
    except Error:
        return None
    return [each for each, param in zip(found, op._forms[0]["outputs"], strict=True) if not param["saved"]]


def takes(call: Call, region: Region, sizes: Sizes) -> bool:
    given = [value.shape_at(sizes) for value in region.inputs]
    return output_types(call.op, call.inputs, call.attributes, given) is not None


def _values(attribute: "Attribute", region: Region, op: Op) -> list[Any]:
    """Those that the region suggests, and the default, the likeliest first."""
    kind, numbers = attribute["type"], region.numbers
    plain = [each for each in numbers if isinstance(each, int | float) and not isinstance(each, bool)]
    ints = [each for each in plain if isinstance(each, int)]
    derived = (
        made for n in plain if 1e-30 < abs(n) < 1e30 for made in (1 / n, -n, 1 - n, n * n, math.sqrt(abs(n)))
    )
    lists = [each for each in numbers if isinstance(each, tuple)]
    found: dict[str, list[Any]] = {
        "float": [float(each) for each in (*plain, *derived, 0, 1) if not math.isnan(each)],
        "int": ints + [-1, *range(len(region.inputs[0].shape))] * (attribute["role"] == "fixed"),
        "bool": [False, True],
        "str": re.findall(r'"([^"]*)"', op._forms[0]["signature"]),
        "dtype": [value.dtype for value in region.outputs],
        "int[]": lists + [(each,) * count for each in ints for count in (1, 2)],
    }
    default = [] if attribute["required"] else [attribute["default"]]
    default = [tuple(each) if isinstance(each, list) else each for each in default]
    return list(dict.fromkeys(default + found.get(kind, []) + [None] * attribute["optional"]))


def settings(op: Op, region: Region, free: bool) -> list[dict[str, Any]]:
    """For the attributes on which no shape depends, or for the others."""
    attributes = [each for each in op._forms[0]["attributes"] if (each["role"] == "free") == free]
    choices = [_values(each, region, op) for each in attributes]
    while math.prod(map(len, choices)) > _MOST_SETTINGS:
        max(choices, key=len).pop()
    names = [each["name"] for each in attributes]
    return [dict(zip(names, values, strict=True)) for values in itertools.product(*choices)]


def _takes_kind(param: "Param", value: Value) -> bool:
    if not param["dtypes"] or value.dtype in param["dtypes"]:
        return True
    return value.is_float and any(dtype in _WIDTHS for dtype in param["dtypes"])


def _orders(params: Sequence["Param"], values: Sequence[Value]) -> Iterator[tuple[int | None, ...]]:
    """Each way to give all of a region's inputs to the op."""
    required = {at for at, param in enumerate(params) if not param["optional"]}
    for places in itertools.permutations(range(len(params)), len(values)):
        if required <= set(places) and all(map(_takes_kind, (params[at] for at in places), values)):
            yield tuple(places.index(at) if at in places else None for at in range(len(params)))


def _layouts(params: Sequence["Param"], order: Sequence[int | None], region: Region) -> Iterator[Inputs]:
    """Each way to bring the inputs to the ranks that the op wants."""
    windows = [(), *dict.fromkeys((node.window,) for node in region.nodes if node.window)]

    def ways(param: "Param", at: int | None, flat: bool) -> list[Operand | None]:
        if at is None:
            return [None]
        value, rank = region.inputs[at], param["rank"]
        found: list[tuple[Step, ...]] = []
        for window in windows:
            if window and window[0].axis >= len(value.shape) - value.is_float:
                continue
            if rank < 0 or (param["batched"] and not flat):
                found.append(window)
            elif len(value.shape) != rank + param["batched"]:
                found.append((*window, Rows(rank + param["batched"])))
            else:
                found += [window] + [(Transpose(),)] * (rank == 2 and not param["batched"] and not window)
        return [Operand(at, value.dtype, steps) for steps in found]

    for flat in False, True:
        yield from itertools.product(*(ways(*each, flat) for each in zip(params, order, strict=True)))


def retyped(inputs: Inputs, dtype: str) -> Inputs:
    return tuple(each._replace(dtype=dtype) if each and each.dtype in _WIDTHS else each for each in inputs)


def holds(wide: str, narrow: str) -> bool:
    return wide == narrow or _WIDTHS.get(wide, 0) > _WIDTHS.get(narrow, 99)


def _dtypes(op: Op, inputs: Inputs, region: Region) -> Iterator[Inputs]:
    """Inputs are widened only to a dtype that the region has at its border, and rounded only by autocast."""
    given = [each.dtype for each in inputs if each and each.dtype in _WIDTHS]
    if lower := region.place.autocast:
        cast = rules.autocast(op._handle, 0, [each and each.dtype for each in inputs], lower)
        if any(value.dtype == lower for value in region.values):
            yield tuple(
                each and each._replace(dtype=to or each.dtype) for each, to in zip(inputs, cast, strict=True)
            )
            return
        if any(each and to and not holds(to, each.dtype) for each, to in zip(inputs, cast, strict=True)):
            return
    yield inputs
    for dtype in sorted({*given, region.outputs[0].dtype} & _WIDTHS.keys()):
        if all(holds(dtype, each) for each in given) and set(given) != {dtype}:
            yield retyped(inputs, dtype)


def _reshape_to(value: Value, region: Region) -> Reshape | None:
    axes = {size: (at, axis) for at, each in enumerate(region.inputs) for axis, size in enumerate(each.shape)}
    shape = [1 if size == 1 else axes.get(size, -1) for size in value.shape]
    return Reshape(tuple(shape)) if shape.count(-1) < 2 else None


def _finishes(
    shape: Shape, value: Value, region: Region, inputs: Inputs, sizes: Sizes
) -> list[tuple[Step, ...]]:
    """The ways from an output of the op to a result of the region."""
    wanted = value.shape_at(sizes)
    if value.producer and value.producer.totals:
        labels = [at for at, each in enumerate(inputs) if each and each.dtype not in _WIDTHS]
        ignored = dict.fromkeys(each for each in value.producer.numbers if type(each) is int)
        over = [Total(True, at, each) for at in labels for each in ignored]
        return [(each,) for each in (*over, Total(True), Total(False))] if shape else [()]
    if shape == wanted:
        return [()]
    reshape = math.prod(shape) == math.prod(wanted) and _reshape_to(value, region)
    return [(reshape,)] if reshape else []


def _outputs(
    types: Sequence[Any], region: Region, inputs: Inputs, sizes: Sizes
) -> Iterator[tuple[Operand, ...]]:
    ways = [
        [
            Operand(at, value.dtype, steps)
            for at, made in enumerate(types)
            if made and (made[0] == value.dtype or (made[0] in _WIDTHS and value.is_float))
            for steps in _finishes(tuple(made[1]), value, region, inputs, sizes)
        ]
        for value in region.outputs
    ]
    return (each for each in itertools.product(*ways) if len({operand.at for operand in each}) == len(each))


def num_steps(call: Call) -> int:
    return sum(len(each.steps) for each in call.inputs + call.outputs if each)


def fitting_calls(op: Op, region: Region, sizes: Sizes) -> list[Call]:
    """With dtypes that the op takes, which need not be the region's. Its free attributes are left out."""
    params, given = op._forms[0]["inputs"], [value.shape_at(sizes) for value in region.inputs]
    calls = []
    for order in _orders(params, region.inputs):
        for fixed in settings(op, region, free=False):
            for layout in dict.fromkeys(_layouts(params, order, region)):
                inputs = tuple(
                    each and _widest(param, each) for param, each in zip(params, layout, strict=True)
                )
                if types := output_types(op, inputs, fixed, given):
                    calls += [
                        Call(op, inputs, fixed, each) for each in _outputs(types, region, inputs, sizes)
                    ]
    fewest = min(map(num_steps, calls), default=0)
    # What fits as it is needs no other arrangement of its rows. A square matrix may need transposing.
    return [call for call in calls if fewest > 0 or not any(map(_moves_rows, call.inputs))]


def _moves_rows(operand: Operand | None) -> bool:
    return operand is not None and any(not isinstance(step, Transpose) for step in operand.steps)


def _widest(param: "Param", operand: Operand) -> Operand:
    if operand.dtype not in _WIDTHS:
        return operand
    return operand._replace(
        dtype=next(n for n in ("f32", "f64", "bf16", "f16") if n in (param["dtypes"] or n))
    )


def typed(call: Call, region: Region, sizes: Sizes) -> Call | None:
    """The call in dtypes that suit the region, if the op has any."""
    given = [value.shape_at(sizes) for value in region.inputs]
    own = tuple(each and each._replace(dtype=region.inputs[each.at].dtype) for each in call.inputs)
    for inputs in _dtypes(call.op, own, region):
        types = output_types(call.op, inputs, call.attributes, given)
        # To widen the inputs and round the result would stand in for a kernel that the op lacks.
        is_widened = any(a and b and not holds(b.dtype, a.dtype) for a, b in zip(inputs, own, strict=True))
        suits = operator.eq if is_widened else holds
        if types and all(suits(types[each.at][0], each.dtype) for each in call.outputs):
            return Call(call.op, inputs, call.attributes, call.outputs)
    return None
