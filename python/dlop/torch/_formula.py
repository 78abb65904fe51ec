"""A generated op's formula in PyTorch's own operators, which torch.onnx.export writes as standard nodes."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dlop import _native
from dlop._core import dtypes, errors, shapes
from dlop.torch import _shapes
from dlop.torch._primitive import Primitive
from dlop.torch._runtime import ArgumentError

_is_wanted = contextvars.ContextVar("is_wanted", default=False)


@contextlib.contextmanager
def standard_onnx_nodes() -> Iterator[None]:
    """A context manager in which `torch.onnx.export` writes elementwise and row ops as standard nodes.

    The model then runs with no plugin. Its row lengths are fixed, but the batch dimensions `...` may be
    dynamic.
    """
    token = _is_wanted.set(True)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def is_wanted_for(primitive: Primitive) -> bool:
    takes_all = not any(param["optional"] for param in primitive.forms[0]["inputs"])
    return (
        _is_wanted.get()
        and takes_all
        and not primitive.takes_unwanted
        and _native.has_formula(primitive.handle)
    )


def _copysign(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where((b < 0) | (torch.ones_like(b) / b < 0), -a.abs(), a.abs())


def _hypot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    big, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    return torch.where((big == 0) | (big == math.inf), big, big * torch.sqrt(1 + (small / big) ** 2))


def _expm1(a: torch.Tensor) -> torch.Tensor:
    grown = a.exp()
    return torch.where(grown == 1, a, torch.where(a.abs() < 1, (grown - 1) * a / grown.log(), grown - 1))


def _log1p(a: torch.Tensor) -> torch.Tensor:
    whole = 1 + a
    return torch.where(whole == 1, a, torch.where(a.abs() < 1, whole.log() * a / (whole - 1), whole.log()))


# Those that PyTorch spells otherwise, that ONNX lacks, or that the exporter would write with less precision.
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "+": torch.add, "*": torch.mul, "/": torch.div, "<": torch.lt, "<=": torch.le, "==": torch.eq,
    "!": torch.logical_not, "&&": torch.logical_and, "||": torch.logical_or, "fabs": torch.abs,
    "rint": torch.round, "copysign": _copysign, "hypot": _hypot, "expm1": _expm1, "log1p": _log1p,
    "-": lambda a, b=None: -a if b is None else a - b,
    "cbrt": lambda a: _copysign(a.abs() ** (1 / 3), a),
    "erfc": lambda a: 1 - a.erf(),
}  # fmt: skip

# ONNX Runtime has no kernel of these for f64.
_ONLY_F32 = {"acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "erf", "erfc", "sinh", "tan"}


def _constant(number: float, dtype: torch.dtype, like: torch.Tensor) -> torch.Tensor:
    """The exporter rounds each float to f32, so an f64 is made of an integer and powers of two."""
    if dtype != torch.float64 or number == 0 or not math.isfinite(number):
        return torch.full((1,), number, dtype=dtype, device=like.device)
    fraction, exponent = math.frexp(number)
    whole = torch.full((1,), int(fraction * 2**53), dtype=torch.int64, device=like.device)
    hundreds = int((exponent - 53) / 100)
    made = whole.double() * 2.0 ** (exponent - 53 - 100 * hundreds)
    for _ in range(abs(hundreds)):
        made = made * 2.0 ** math.copysign(100, hundreds)
    return made


def _converted(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An integer saturates, and is 0 for NaN. ONNX's cast leaves both open."""
    if dtype.is_floating_point or dtype == torch.bool:
        return value.to(dtype)
    limits = torch.iinfo(dtype)
    top = limits.max if limits.bits < 64 else int(math.nextafter(limits.max, 0))
    low, high = (_constant(float(each), torch.float64, value) for each in (limits.min, top))
    wide = torch.where(value.isnan(), 0, value).double()
    whole = wide.maximum(low).minimum(high).to(dtype)
    return whole if top == limits.max else whole + (wide > high).to(dtype) * (limits.max - top)


@dataclass
class _Evaluation:
    """A row is a tensor with the row last, and a scalar one whose last size is 1."""

    nodes: "list[_native._Node]"
    inputs: list[torch.Tensor]
    real: torch.dtype  # that rows are computed in
    has_f64: bool  # among the op's tensors
    values: dict[int, torch.Tensor] = field(default_factory=dict)

    def number(self, at: int) -> Any:
        return self.nodes[at][3]

    def tensor(self, at: int, dtype: torch.dtype) -> torch.Tensor:
        dtype = torch.bool if self.nodes[at][5] else dtype
        if self.number(at) is None:
            return self.values[at].to(dtype)
        return _constant(self.number(at), dtype, self.inputs[0])

    def positions(self, at: int) -> torch.Tensor:
        start, step, count = self.nodes[at][1]
        steps = torch.arange(int(self.number(count)), device=self.inputs[0].device)
        return self.tensor(start, torch.float64) + self.tensor(step, torch.float64) * steps.double()

    def compute(self, at: int) -> torch.Tensor:
        name, operands, index, _, is_exact, _ = self.nodes[at]
        dtype = torch.float64 if is_exact else self.real
        if name in _ONLY_F32 and not self.has_f64:
            dtype = torch.float32
        if name == "input":
            return self.inputs[index]
        if name == "arange":
            return self.positions(at)
        first = self.tensor(operands[0], dtype)
        match name:
            case "sum":
                return first.sum(-1, keepdim=True)
            case "max" | "take" if first.shape[-1] == 0:
                return first.sum(-1, keepdim=True) - (math.inf if name == "max" else 0)
            case "max":  # ONNX's may pass over a NaN
                nans = torch.where(first.isnan(), first, 0).sum(-1, keepdim=True)
                return first.amax(-1, keepdim=True) + nans
            case "full":
                return first.expand(*first.shape[:-1], int(self.number(operands[1])))
            case "slice":
                return first.index_select(-1, self.values[operands[1]].long())
            case "concatenate":
                return torch.cat(_with_one_batch(first, self.tensor(operands[1], dtype)), -1)
            case "take":
                row, position = _with_one_batch(first, self.tensor(operands[1], torch.float64))
                return row.gather(-1, position.clamp(0, row.shape[-1] - 1).long())
        function = _FUNCTIONS.get(name) or getattr(torch, name)
        result: torch.Tensor = function(first, *(self.tensor(each, dtype) for each in operands[1:]))
        return result


def _with_one_batch(*tensors: torch.Tensor) -> list[torch.Tensor]:
    batch = torch.broadcast_shapes(*(each.shape[:-1] for each in tensors))  # type: ignore[no-untyped-call]
    return [each.expand(*batch, each.shape[-1]) for each in tensors]


def evaluate(
    primitive: Primitive,
    inputs: Sequence[Any],
    lengths: Sequence[int],
    attributes: Sequence[float],
    types: Sequence[shapes.Type],
) -> list[torch.Tensor]:
    """`lengths` has -1 for a scalar, and `types` are the outputs'."""
    numbers = [*map(float, attributes)]
    try:
        nodes, outputs, checks = _native.formula(primitive.handle, lengths, numbers)
    except errors.ArgumentError as error:
        raise ArgumentError(f"{primitive.name}: {error}") from None
    wanted = [(dtypes.to_torch(each[0]), [*map(_shapes.number, each[1])]) for each in types if each]
    rows = [x if length >= 0 else x.unsqueeze(-1) for x, length in zip(inputs, lengths, strict=True)]
    given = [*(x.dtype for x in inputs), *(dtype for dtype, _ in wanted)]
    is_wide = _native.needs_f64(primitive.handle, lengths, numbers, [*map(dtypes.name_of, given)])
    found = _Evaluation(nodes, rows, torch.float64 if is_wide else torch.float32, torch.float64 in given)
    for at in range(len(nodes)):
        if found.number(at) is None:
            found.values[at] = found.compute(at)

    results = []
    for at, (dtype, shape), param in zip(outputs, wanted, primitive.forms[0]["outputs"], strict=True):
        value = found.tensor(at, torch.float64 if nodes[at][4] else found.real)
        for check in checks:  # ONNX has no assertion, but a gather that is out of range fails
            value = value + value.new_zeros(1)[found.tensor(check, torch.bool).long()]
        if param["summed"]:
            batched = (
                x for x, each in zip(rows, primitive.forms[0]["inputs"], strict=True) if each["batched"]
            )
            value = _with_one_batch(value, *batched)[0].reshape(-1, value.shape[-1]).sum(0)
        value = _converted(value, dtype)
        results.append((value if param["rank"] else value.squeeze(-1)).expand(shape))
    return results
