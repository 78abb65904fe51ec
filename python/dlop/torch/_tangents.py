"""Forward mode: a call on dual tensors runs on their primals, and the op's tangent op gives the tangents."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from dlop._core import rules
from dlop.torch._primitive import MaybeTensor, Primitive
from dlop.torch._runtime import Error, without_autocast


def _unpack(tensor: MaybeTensor) -> tuple[MaybeTensor, MaybeTensor]:
    if tensor is None or tensor.layout != torch.strided:
        return tensor, None
    primal, tangent = forward_ad.unpack_dual(tensor)  # type: ignore[no-untyped-call]
    return tensor if tangent is None else primal, tangent


def is_dual(tensor: MaybeTensor) -> bool:
    return _unpack(tensor)[1] is not None


def _refusal(primitive: Primitive, why: str) -> Error:
    return Error(f"{primitive.name}: has no forward-mode derivative, since {why}")


def push_forward(
    primitive: Primitive, duals: Sequence[MaybeTensor], extras: Sequence[Any]
) -> list[MaybeTensor]:
    """The call's outputs, as dual tensors."""
    inputs, tangents = (list(each) for each in zip(*map(_unpack, duals), strict=True))
    form = primitive.form_index(inputs)
    early = rules.Wiring(primitive.handle, form, len(inputs), tangent=True)
    for at, tangent in enumerate(tangents):
        if tangent is not None and (why := early.obstacle(at)):
            raise _refusal(primitive, why)

    # It writes to copies: the tangent op may read the old values, and only `copy_` writes a tangent too.
    copies = [
        each.clone() if at in early.written and each is not None else each for at, each in enumerate(inputs)
    ]
    outputs = primitive.call(copies, extras)
    wiring = rules.Wiring(primitive.handle, form, len(inputs), len(outputs), tangent=True)
    results = outputs + [copies[at] for at in wiring.written]
    ins, outs = primitive.places(inputs, outputs)
    params = outs.params + [ins.params[at] for at in wiring.written]

    pools = {"input": inputs, "output": results, "tangent": tangents}
    taken = [pools[role][at] for role, at, _ in wiring.sources]
    for index, (role, at, optional) in enumerate(wiring.sources):
        if role == "tangent" and taken[index] is None and not optional and inputs[at] is not None:
            taken[index] = torch.zeros_like(inputs[at])
    derivative = primitive.siblings[primitive.forms[form]["tangent"] or ""]
    wanted = [each is not None for each in results]
    with without_autocast():
        found = derivative.call(
            taken, derivative.extras_from(primitive, extras, wiring, wiring.unwanted(wanted))
        )

    moved = dict(zip(wiring.targets, found, strict=True))
    for at, (result, param) in enumerate(zip(results, params, strict=True)):
        if result is None or not (result.is_floating_point() or result.is_complex()):
            continue
        if wiring.fate(at) == "refused":
            if not param["saved"]:
                raise _refusal(primitive, f"its tangent op gives no tangent of '{param['name']}'")
            moved[at] = torch.zeros_like(
                result
            )  # so that a backward which reads it comes here, and is refused
        if (tangent := moved.get(at)) is not None:
            results[at] = forward_ad.make_dual(result, tangent.expand_as(result))  # type: ignore[no-untyped-call]
    for at, result in zip(wiring.written, results[len(outputs) :], strict=True):
        if (target := duals[at]) is not None and result is not None:
            target.copy_(result)
    return results[: len(outputs)]
