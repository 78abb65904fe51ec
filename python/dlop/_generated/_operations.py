"""Python's operators and functions on scalars, with Python's meaning."""

import ast
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from numbers import Integral, Real
from typing import Any

import numpy as np

from dlop import _native
from dlop._generated import _terms
from dlop._generated._terms import Scalar, Term, Unsupported, Value, arithmetic, call, compare, where


def constant(number: object) -> float:
    """A Python or NumPy number as a bool, an int of at most 64 bits, or a float."""
    if type(number) is bool or type(number) is float:
        return number
    if isinstance(number, np.bool_):
        return bool(number)
    if not isinstance(number, Real):
        raise Unsupported(f"expected a number; got {type(number).__name__}")
    if isinstance(number, Integral) and abs(int(number)) < 2**63:
        return int(number)
    return _work_out(float, number)


def _work_out(function: Callable[..., Any], *operands: object) -> float:
    try:
        return constant(function(*operands))
    except (ArithmeticError, ValueError) as error:
        raise Unsupported(f"this constant cannot be computed: {error}") from None


def _constant_power(base: float, exponent: float) -> float:
    exact = isinstance(base, int) and isinstance(exponent, int) and 0 <= exponent < 64
    return base**exponent if exact else math.pow(base, exponent)


def _remainder(a: Scalar, b: Scalar) -> tuple[Term, Term]:
    """C's remainder, and whether its sign differs from Python's, which is that of `b`."""
    rest = call("fmod", a, b)
    return rest, compare("<", arithmetic("*", rest, apply(math.copysign, (1, b))), 0)


def _modulo(a: Scalar, b: Scalar) -> Term:
    """A zero gets the sign of `b` by arithmetic, since copysign has no slope there."""
    rest, wraps = _remainder(a, b)
    sign = apply(math.copysign, (1, b))
    signed = arithmetic("*", arithmetic("+", arithmetic("*", rest, sign), 0), sign)
    return where(wraps, arithmetic("+", rest, b), signed)


def _floor_divide(a: Scalar, b: Scalar) -> Value:
    """Not floor(a / b), whose quotient may round up to a whole number."""
    rest, wraps = _remainder(a, b)
    whole = call("rint", arithmetic("/", arithmetic("-", a, rest), b))
    floored = where(wraps, arithmetic("-", whole, 1), whole)
    quotient = call("rint", arithmetic("/", a, b))
    return _terms.choose(_terms.truth(b), call("copysign", floored, quotient), quotient)


def _log(x: Scalar, base: Scalar | None = None) -> Term:
    return (
        call("log", x) if base is None else arithmetic("/", apply(math.log, (x,)), apply(math.log, (base,)))
    )


def _chain(function: Callable[..., Any], name: str, *operands: Scalar) -> Value:
    if len(operands) == 2:
        return call(name, *operands)
    return reduce(lambda a, b: _terms.scalar(apply(function, (a, b))), operands)


def _bitwise(logic: Callable[..., Value], *operands: Scalar) -> Value:
    if not all(map(_terms.is_bool, operands)):
        raise Unsupported("'&', '|' and '~' take only conditions here; put each comparison in parentheses")
    return logic(*operands)


_ONE, _TWO, _MANY = range(1, 2), range(2, 3), range(2, 256)
SAME_NAME = [name for name in _native.FUNCTIONS_OF_ONE if hasattr(math, name)]
_ARITHMETIC = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/"}
_COMPARISONS = {
    operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=",
    operator.eq: "==", operator.ne: "!=",
}  # fmt: skip

# For each function: how many arguments it takes, and its term when they are not all constants.
_FUNCTIONS: dict[object, tuple[range, Callable[..., Value]]] = {
    **{getattr(math, name): (_ONE, partial(call, name)) for name in SAME_NAME},
    **{getattr(math, name): (_TWO, partial(call, name)) for name in ("atan2", "copysign", "fmod", "pow")},
    **{
        getattr(math, name): (_ONE, partial(call, name, is_bool=True))
        for name in ("isfinite", "isinf", "isnan")
    },
    **{function: (_TWO, partial(arithmetic, sign)) for function, sign in _ARITHMETIC.items()},
    **{function: (_TWO, partial(compare, sign)) for function, sign in _COMPARISONS.items()},
    math.degrees: (_ONE, lambda x: arithmetic("*", x, 180 / math.pi)),
    math.radians: (_ONE, lambda x: arithmetic("*", x, math.pi / 180)),
    math.fabs: (_ONE, partial(call, "abs")),
    math.hypot: (_MANY, partial(_chain, math.hypot, "hypot")),
    math.log: (range(1, 3), _log),
    abs: (_ONE, partial(call, "abs")),
    bool: (_ONE, _terms.truth),
    float: (_ONE, _terms.real),
    int: (_ONE, partial(call, "trunc")),
    max: (_MANY, partial(_chain, max, "max")),
    min: (_MANY, partial(_chain, min, "min")),
    pow: (_TWO, partial(call, "pow")),
    round: (_ONE, partial(call, "rint")),
    operator.and_: (_TWO, partial(_bitwise, _terms.both)),
    operator.or_: (_TWO, partial(_bitwise, _terms.either)),
    operator.invert: (_ONE, partial(_bitwise, _terms.negation)),
    operator.floordiv: (_TWO, _floor_divide),
    operator.mod: (_TWO, _modulo),
    operator.neg: (_ONE, lambda x: Term("-", (_terms.real(x),), _terms.Binding.PREFIX)),
    operator.not_: (_ONE, lambda x: _terms.negation(_terms.truth(x))),
    operator.pos: (_ONE, _terms.real),
}

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: pow,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Not: operator.not_,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.Invert: operator.invert,
}  # fmt: skip


def is_known(function: object) -> bool:
    return any(function is known for known in _FUNCTIONS)


def apply(function: Callable[..., Any], arguments: Sequence[Value]) -> Value:
    counts, make = _FUNCTIONS[function]
    if len(arguments) not in counts:
        wanted = counts.start if len(counts) == 1 else f"{counts.start} to {counts[-1]}"
        raise Unsupported(f"{function.__name__} takes {wanted} argument(s) here; got {len(arguments)}")
    operands = [_terms.scalar(argument) for argument in arguments]
    if function is operator.invert or any(isinstance(operand, Term) for operand in operands):
        return make(*operands)
    return _work_out(_constant_power if function is pow else function, *operands)


def operate(sign: ast.AST, *operands: Value) -> Value:
    if type(sign) not in _OPERATORS:
        raise Unsupported("this operator is not supported")
    return apply(_OPERATORS[type(sign)], operands)
