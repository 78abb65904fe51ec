"""NumPy's functions on terms. Each takes its arguments as NumPy does."""

import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from dlop._generated import _terms
from dlop._generated._operations import SAME_NAME, apply, is_known
from dlop._generated._terms import Term, Unsupported, Value, call

Table = dict[object, Callable[..., Value]]


def _do(function: Callable[..., Any], /, *arguments: Value) -> Value:
    return apply(function, arguments)


def _extreme(name: str, plain: Callable[..., Any], a: Value, b: Value, /) -> Value:
    return call(name, a, b) if isinstance(a, Term) or isinstance(b, Term) else _do(plain, a, b)


_maximum, _minimum = partial(_extreme, "maximum", max), partial(_extreme, "minimum", min)


def _where(condition: Value, then: Value, otherwise: Value, /) -> Value:
    condition = _terms.truth(condition)
    if isinstance(condition, Term) and not (_terms.is_bool(then) and _terms.is_bool(otherwise)):
        return _terms.where(condition, then, otherwise)
    return _terms.choose(condition, _terms.scalar(then), _terms.scalar(otherwise))


def _clip(
    a: Value,
    a_min: Value | None = None,
    a_max: Value | None = None,
    *,
    min: Value | None = None,
    max: Value | None = None,
) -> Value:
    for bound, limit in (a_min, _maximum), (min, _maximum), (a_max, _minimum), (max, _minimum):
        a = a if bound is None else limit(a, bound)
    return a


def _sign(x: Value, /) -> Value:
    return _where(_do(operator.gt, x, 0), 1, _where(_do(operator.lt, x, 0), -1, _do(math.trunc, x)))


def _logaddexp(a: Value, b: Value, /) -> Value:
    """Each side is smooth where the two meet, so every derivative is right there."""
    is_first = _do(operator.ge, a, b)
    greater, lesser = _where(is_first, a, b), _where(is_first, b, a)
    rest = _do(math.log1p, _do(math.exp, _do(operator.sub, lesser, greater)))
    return _where(_do(math.isinf, greater), _maximum(a, b), _do(operator.add, greater, rest))


def _logical(function: Callable[..., Any], /, *operands: Value) -> Value:
    return apply(function, [_terms.truth(each) for each in operands])


_SAME_NAME = *SAME_NAME, "copysign", "degrees", "fmod", "hypot", "isfinite", "isinf", "isnan", "radians"
_INVERSES = "cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh"
_ALIASES: dict[object, Callable[..., Any]] = {
    **{getattr(np, name): getattr(math, name) for name in _SAME_NAME if hasattr(np, name)},
    **{getattr(np, f"arc{name}"): getattr(math, f"a{name}") for name in _INVERSES},
    np.abs: abs, np.add: operator.add, np.divide: operator.truediv, np.equal: operator.eq, np.float32: float,
    np.float64: float, np.floor_divide: operator.floordiv, np.greater: operator.gt,
    np.greater_equal: operator.ge, np.less: operator.lt, np.less_equal: operator.le, np.mod: operator.mod,
    np.multiply: operator.mul, np.negative: operator.neg, np.not_equal: operator.ne, np.power: pow,
    np.rint: round, np.round: round, np.subtract: operator.sub,
}  # fmt: skip

OF_ELEMENTS: Table = {
    **{function: partial(_do, plain) for function, plain in _ALIASES.items()},
    np.clip: _clip,
    np.log: lambda x, /: _do(math.log, x),
    np.logaddexp: _logaddexp,
    np.logical_and: partial(_logical, operator.and_),
    np.logical_not: partial(_logical, operator.invert),
    np.logical_or: partial(_logical, operator.or_),
    np.maximum: _maximum,
    np.minimum: _minimum,
    np.reciprocal: lambda x, /: _do(operator.truediv, 1, x),
    np.sign: _sign,
    np.square: lambda x, /: _do(operator.mul, x, x),
    np.where: _where,
}


def _row(value: Value) -> Term:
    if not (isinstance(value, Term) and value.is_row):
        raise Unsupported(f"expected a row; got a {'tuple' if isinstance(value, tuple) else 'scalar'}")
    return value


def _make(name: str, *operands: Value, is_row: bool, is_bool: bool = False) -> Term:
    term = call(name, *operands)
    term.is_row = is_row
    return _terms.compare("!=", term, 0) if is_bool else term


def broadcast(value: Value, operands: Sequence[Value]) -> Value:
    """The result of an elementwise function, which is a row if any operand is, even one that it ignores."""
    if isinstance(value, tuple):
        return tuple(broadcast(each, operands) for each in value)
    row = min(filter(_terms.is_row, operands), key=_terms.may_be_scalar, default=None)
    if row is None or not _terms.may_be_scalar(value):
        return value
    made = _terms.arithmetic("*", value, _full(length(row), 1))
    made.is_scalar_at_times = _terms.may_be_scalar(row)
    return _terms.truth(made) if _terms.is_bool(value) else made


def as_float(value: Value, /) -> Value:
    return _do(operator.mul, value, 1.0)


def add(a: Value, b: Value, /) -> Value:
    if _terms.is_bool(a) and _terms.is_bool(b) and (isinstance(a, Term) or isinstance(b, Term)):
        raise Unsupported("NumPy's sum of two conditions is their 'or'; write '|', or multiply one by 1.0")
    return _do(operator.add, a, b)


def _check_summable(value: Value) -> None:
    if _terms.is_row(value) and _terms.may_be_scalar(value):
        raise Unsupported(
            "this sums what is a row on one branch and a scalar on another; "
            "make both rows, as with np.full_like"
        )


def _check_axis(axis: Value | None) -> None:
    if isinstance(axis, Term) or axis not in (None, 0, -1):
        raise Unsupported("a row has one dimension, so 'axis' must be 0, -1 or None")


def length(row: Value, /) -> Value:
    if isinstance(row, tuple):
        return len(row)
    made = _make("len", _row(row), is_row=False)
    made.is_integer = True
    return made


def _reduce(name: str, a: Value, /, axis: Value | None = None, *, keepdims: Value = False) -> Value:
    """A scalar combines with rows as an array of one element would, so `keepdims` changes nothing."""
    _check_axis(axis)
    if name == "sum":
        _check_summable(a)
    return _make(name, a, is_row=False) if _terms.is_row(a) else _terms.real(a)


def _var(a: Value, /, axis: Value | None = None, *, ddof: Value = 0, keepdims: Value = False) -> Value:
    _check_axis(axis)
    return _make("var", _row(a), ddof, is_row=False)


def _root(square: Value) -> Value:
    """Its slope at 0 is 0, as PyTorch has it for a norm and a standard deviation."""
    return _where(_do(operator.eq, square, 0), 0, _do(math.sqrt, square))


def _std(a: Value, /, axis: Value | None = None, *, ddof: Value = 0, keepdims: Value = False) -> Value:
    return _root(_var(a, axis, ddof=ddof))


def _any(a: Value, /, axis: Value | None = None, *, keepdims: Value = False) -> Value:
    return _do(operator.gt, _reduce("max", _terms.truth(a), axis), 0)


def _all(a: Value, /, axis: Value | None = None, *, keepdims: Value = False) -> Value:
    return _do(operator.not_, _any(_do(operator.not_, a), axis))


def dot(a: Value, b: Value, /) -> Value:
    if not (_terms.is_row(a) and _terms.is_row(b)):
        return _do(operator.mul, a, b)
    _check_summable(a)
    _check_summable(b)
    return _make("dot", a, b, is_row=False, is_bool=_terms.is_bool(a) and _terms.is_bool(b))


def _norm(x: Value, /, *, axis: Value | None = None, keepdims: Value = False) -> Value:
    _check_axis(axis)
    return _root(dot(_terms.real(_row(x)), x))


def _builtin_extreme(plain: Callable[..., Any], /, *arguments: Value) -> Value:
    if len(arguments) != 1:
        return apply(plain, arguments)
    (only,) = arguments
    return apply(plain, only) if isinstance(only, tuple) else _reduce(plain.__name__, _row(only))


def _builtin_sum(items: Value, /) -> Value:
    if not isinstance(items, tuple):
        return _reduce("sum", _row(items))
    return reduce(add, (0, *items))


def _full(shape: Value, fill_value: Value) -> Value:
    size = shape[0] if isinstance(shape, tuple) and len(shape) == 1 else shape
    return _make("full", size, fill_value, is_row=True, is_bool=_terms.is_bool(fill_value))


def _full_like(a: Value, fill_value: Value) -> Value:
    if _terms.is_bool(a):
        fill_value = _terms.truth(fill_value)
    elif not _terms.is_integer(a):
        fill_value = as_float(fill_value)
    else:
        fill_value = _do(operator.mul, _do(int, fill_value), 1)
    return broadcast(fill_value, [a])


def _arange(start: Value, stop: Value | None = None, step: Value = 1) -> Value:
    return _make("arange", *((0, start) if stop is None else (start, stop)), step, is_row=True)


def _concatenate(arrays: Value, /, axis: Value | None = 0) -> Value:
    _check_axis(axis)
    if not isinstance(arrays, tuple) or not arrays:
        raise Unsupported("expected a list of rows")
    rows = [_array(each) if isinstance(each, tuple) else _row(each) for each in arrays]
    return reduce(
        lambda a, b: _make("concatenate", a, b, is_row=True, is_bool=a.is_bool and b.is_bool), map(_row, rows)
    )


def _array(items: Value, /) -> Value:
    return _concatenate(tuple(_full(1, each) for each in items)) if isinstance(items, tuple) else _copy(items)


def _copy(a: Value, /) -> Value:
    return _do(operator.not_, _do(operator.not_, a)) if _terms.is_bool(a) else _do(operator.mul, a, 1)


def part(row: Value, start: Value | None, stop: Value | None, step: Value | None) -> Value:
    """`row[start:stop:step]`, which in NumPy is a view."""
    bounds = [math.nan if each is None else each for each in (start, stop)]
    made = _make(
        "slice", _row(row), *bounds, 1 if step is None else step, is_row=True, is_bool=_terms.is_bool(row)
    )
    made.is_shared = _row(row).is_shared = True
    made.is_integer = _terms.is_integer(row)
    return made


def element(whole: Value, index: Value) -> Value:
    """`whole[index]`."""
    if isinstance(whole, tuple):
        if not isinstance(index, int) or not -len(whole) <= index < len(whole):
            raise Unsupported(f"a tuple of {len(whole)} values needs a constant index within it")
        return whole[index]
    if _terms.is_row(index) or _terms.is_bool(index) or isinstance(index, tuple | float):
        raise Unsupported("an index must be one integer; to choose among elements, use np.where")
    return _make("at", _row(whole), index, is_row=False, is_bool=_terms.is_bool(whole))


def _split(ary: Value, indices_or_sections: Value, axis: Value | None = 0) -> Value:
    _check_axis(axis)
    count = indices_or_sections
    if isinstance(count, tuple):
        cuts = [*count]
    elif isinstance(count, int) and 0 < count <= 64:
        size = _do(operator.truediv, length(ary), count)  # a slice refuses one that is not whole
        cuts = [_do(operator.mul, size, at) for at in range(1, count)]
    else:
        raise Unsupported("a row is split at a list of positions, or into a constant 1 to 64 parts")
    return tuple(part(ary, start, stop, 1) for start, stop in zip([None, *cuts], [*cuts, None], strict=True))


def _flip(m: Value, axis: Value | None = None) -> Value:
    _check_axis(axis)
    return part(m, None, None, -1)


FLOAT_TYPES = float, np.float32, np.float64
OF_ROWS: Table = {
    **OF_ELEMENTS,
    **{getattr(np, name): partial(_reduce, name) for name in ("sum", "mean", "max", "min")},
    **dict.fromkeys(FLOAT_TYPES, as_float),
    len: length,
    max: partial(_builtin_extreme, max),
    min: partial(_builtin_extreme, min),
    sum: _builtin_sum,
    np.add: add,
    np.all: _all,
    np.amax: partial(_reduce, "max"),
    np.amin: partial(_reduce, "min"),
    np.any: _any,
    np.arange: _arange,
    np.array: _array,
    np.concatenate: _concatenate,
    np.copy: _copy,
    np.dot: dot,
    np.flip: _flip,
    np.full: _full,
    np.full_like: _full_like,
    np.linalg.norm: _norm,
    np.ones: lambda shape: _full(shape, 1.0),
    np.ones_like: lambda a: _full_like(a, 1),
    np.split: _split,
    np.std: _std,
    np.var: _var,
    np.zeros: lambda shape: _full(shape, 0.0),
    np.zeros_like: lambda a: _full_like(a, 0),
}
METHODS: dict[str, Callable[..., Value]] = {
    name: OF_ROWS[getattr(np, name)]
    for name in ("all", "any", "clip", "copy", "dot", "max", "mean", "min", "round", "std", "sum", "var")
}


def find(table: Table, function: object) -> Callable[..., Value] | None:
    return next((own for known, own in table.items() if known is function), None)


def advice(name: str, has_rows: bool) -> str:
    """What to do instead of calling a function that is not allowed. `name` is the last part of its name."""
    if find(OF_ROWS if has_rows else OF_ELEMENTS, getattr(np, name, None)):
        return f"use np.{name}"
    if is_known(getattr(math, name, None)):
        return f"use math.{name}"
    if find(OF_ROWS, getattr(np, name, None)):
        return "an elementwise function sees only one element, so write a row function with dlop.rowwise"
    return "use the functions that the manual lists, or your own"


def run(
    function: Callable[..., Value],
    name: str,
    positional: Sequence[Value | None],
    named: Mapping[str, Value | None],
) -> Value:
    try:
        inspect.signature(function).bind(*positional, **named)
    except TypeError as error:
        raise Unsupported(f"{name}: {error}") from None
    result = function(*positional, **named)
    given = [each for each in (*positional, *named.values()) if each is not None]
    return broadcast(result, given) if function in OF_ELEMENTS.values() else result
