"""A call of an op, with its steps. The same code runs on tensors, and writes FX nodes through proxies."""

from collections.abc import Callable, Sequence
from typing import Any

from dlop._core import dtypes
from dlop._substitute.adapter import Call, Operand, Reshape, Rows, Total, Transpose
from dlop._substitute.graph import Window
from dlop._substitute.ops import shown_outputs
from dlop.torch._registry import _public_operator

Order = Sequence[int]  # of a tensor's dimensions in memory, outermost first


def inverse(order: Order) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _stepped(
    x: Any, operand: Operand, dtype: str, rank: int, inputs: Sequence[Any], taken: Sequence[Any]
) -> Any:
    if dtype != operand.dtype:
        x = x.to(dtypes.to_torch(operand.dtype))
    for step in operand.steps:
        match step:
            case Window(axis, start, stop):
                x = x[(slice(None),) * axis + (slice(start, stop),)]
            case Rows(0):
                x = x.reshape(())
            case Rows(wanted):
                x = x.flatten(0, rank - wanted) if rank > wanted else x[(None,) * (wanted - rank)]
            case Transpose():
                x = x.t()
            case Reshape(shape):
                x = x.reshape([n if isinstance(n, int) else inputs[n[0]].size(n[1]) for n in shape])
            case Total(mean, None, _):
                x = x.mean() if mean else x.sum()
            case Total(mean, int(labels), ignored):
                # With no term at all, the mean is NaN and the gradients must still be 0.
                kept = taken[labels] != ignored
                x = x.where(kept, 0).sum() / kept.sum() if mean else x.where(kept, 0).sum()
    return x


def make_call(
    call: Call,
    inputs: Sequence[Any],
    types: Sequence[tuple[str, int]],
    made: Sequence[str],
    order: Order = (),
    invoke: Callable[..., Any] = lambda operator, *args, **kwargs: operator(*args, **kwargs),
) -> list[Any]:
    """The region's results. `types` has the dtype and rank of each of its inputs, and `made` the op's dtypes.

    With `order`, the op sees the dimensions of `...` in that order, so that its results lie so in memory.
    """
    taken = []
    for param, operand in zip(call.op._forms[0]["inputs"], call.inputs, strict=True):
        x: Any = operand and _stepped(inputs[operand.at], operand, *types[operand.at], inputs, ())
        if operand and order and param["batched"]:
            missing = len(order) + param["rank"] - types[operand.at][1]
            x = (x[(None,) * missing] if missing else x).permute(
                *order, *range(len(order), len(order) + param["rank"])
            )
        taken.append(x)
    kinds = {each["name"]: each["type"] for each in call.op._forms[0]["attributes"]}
    attributes = {
        name: dtypes.to_torch(value) if kinds[name] == "dtype" and value else value
        for name, value in call.attributes.items()
    }
    result = invoke(_public_operator(call.op).default, *taken, **attributes)
    shown, results = shown_outputs(call.op), []
    for operand, dtype in zip(call.outputs, made, strict=True):
        y = result[operand.at] if len(shown) > 1 else result
        if order:
            y = y.permute(*inverse(order), *range(len(order), len(order) + shown[operand.at]["rank"]))
        # A total is taken before its result is rounded.
        y = _stepped(y, operand._replace(dtype=dtype), dtype, 0, inputs, taken)
        results.append(y if dtype == operand.dtype else y.to(dtypes.to_torch(operand.dtype)))
    return results


def can_reorder(call: Call) -> bool:
    operands = [each for each in call.inputs + call.outputs if each]
    form = call.op._forms[0]
    return not any(each.steps for each in operands) and all(each["batched"] for each in form["outputs"])
