"""What a function computes, as terms of C++, with all that is constant worked out."""

import itertools
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias


class Binding(IntEnum):
    """How tightly a term's text holds together."""

    LOGIC = 1
    COMPARISON = 2
    SUM = 3
    PRODUCT = 4
    PREFIX = 5
    CALL = 6
    SUFFIX = 7


class Unsupported(Exception):
    """A reason to refuse the code being read. Whoever knows the line adds it."""


next_serial = itertools.count().__next__

_KEEP_INTEGERS = {"+", "-", "*"} | {
    f"dlop::{name}"
    for name in (
        "abs", "arange", "at", "concatenate", "dot", "full", "max", "maximum", "min", "minimum", "sum",
        "where",
    )
}  # fmt: skip


@dataclass(eq=False)
class Term:
    """A number or a row that is not known until the op runs. With no operands, it is a parameter."""

    spelling: str
    operands: tuple["Scalar", ...] = ()
    binding: Binding = Binding.CALL
    is_bool: bool = False
    name: str | None = None  # of the first variable that held it
    varies: bool = False  # whether it depends on an input
    is_row: bool = False
    is_shared: bool = False  # whether NumPy would reach its memory by another name too
    is_integer: bool = False  # whether NumPy is known to hold it as integers
    is_scalar_at_times: bool = False  # whether it is a row that some branch leaves a scalar
    num_operations: int = 1  # more for a call that is not inlined
    serial: int = field(default_factory=next_serial)

    def __post_init__(self) -> None:
        self.varies |= any(isinstance(operand, Term) and operand.varies for operand in self.operands)
        if any(map(is_row, self.operands)):
            self.is_row, self.is_scalar_at_times = True, all(map(may_be_scalar, self.operands))
        self.is_integer |= self.spelling in _KEEP_INTEGERS and all(map(is_integer, self.operands))


Scalar: TypeAlias = Term | float
Value: TypeAlias = Scalar | tuple["Value", ...]


def scalar(value: Value) -> Scalar:
    if isinstance(value, tuple | None):
        raise Unsupported(f"expected a number; got {'a tuple' if value is not None else None}")
    return value


def is_bool(value: Value) -> bool:
    return value.is_bool if isinstance(value, Term) else isinstance(value, bool)


def is_row(value: Value) -> bool:
    return isinstance(value, Term) and value.is_row


def is_integer(value: Value) -> bool:
    """A bool counts."""
    return value.is_integer or value.is_bool if isinstance(value, Term) else isinstance(value, int)


def may_be_scalar(value: Value) -> bool:
    return not isinstance(value, Term) or not value.is_row or value.is_scalar_at_times


def is_shared(value: Value) -> bool:
    return isinstance(value, Term) and value.is_row and value.is_shared


def real(value: Value) -> Scalar:
    value = scalar(value)
    return where(value, 1, 0) if isinstance(value, Term) and value.is_bool else value


def truth(value: Value) -> Term | bool:
    value = scalar(value)
    if not isinstance(value, Term):
        return bool(value)
    return value if value.is_bool else compare("!=", value, 0)


def call(name: str, *operands: Value, is_bool: bool = False) -> Term:
    return Term(f"dlop::{name}", tuple(map(real, operands)), is_bool=is_bool)


def arithmetic(operator: str, a: Value, b: Value) -> Term:
    return Term(operator, (real(a), real(b)), Binding.SUM if operator in "+-" else Binding.PRODUCT)


def compare(operator: str, a: Value, b: Value) -> Term:
    return Term(operator, (real(a), real(b)), Binding.COMPARISON, is_bool=True)


def negation(a: Term | bool) -> Term | bool:
    return Term("!", (a,), Binding.PREFIX, is_bool=True) if isinstance(a, Term) else not a


def both(a: Term | bool, b: Term | bool) -> Term | bool:
    if isinstance(a, Term) and isinstance(b, Term):
        return Term("&&", (a, b), Binding.LOGIC, is_bool=True)
    return (b and a) if isinstance(a, Term) else (a and b)


def either(a: Term | bool, b: Term | bool) -> Term | bool:
    if isinstance(a, Term) and isinstance(b, Term):
        return Term("||", (a, b), Binding.LOGIC, is_bool=True)
    return (b or a) if isinstance(a, Term) else (a or b)


def where(condition: Term, then: Value, otherwise: Value) -> Term:
    return Term("dlop::where", (condition, real(then), real(otherwise)))


def choose(condition: Term | bool, then: Value, otherwise: Value) -> Value:
    """`then if condition else otherwise`, for values of any kind."""
    if not isinstance(condition, Term) or then is otherwise:
        return then if condition else otherwise
    if isinstance(then, tuple) or isinstance(otherwise, tuple):
        if not (isinstance(then, tuple) and isinstance(otherwise, tuple) and len(then) == len(otherwise)):
            raise Unsupported("every branch must give the same number of values")
        return tuple(choose(condition, a, b) for a, b in zip(then, otherwise, strict=True))
    if not (is_bool(then) and is_bool(otherwise)):
        chosen: Term | bool = where(condition, then, otherwise)
    elif then is condition:
        chosen = either(condition, truth(otherwise))
    elif otherwise is condition:
        chosen = both(condition, truth(then))
    else:
        chosen = either(both(condition, truth(then)), both(negation(condition), truth(otherwise)))
    if isinstance(chosen, Term) and not condition.is_row:
        chosen.is_shared |= is_shared(then) or is_shared(otherwise)
        chosen.is_scalar_at_times = chosen.is_row and (may_be_scalar(then) or may_be_scalar(otherwise))
    return chosen
