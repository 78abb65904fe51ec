"""Forward mode: a call on dual tensors runs on their primals, and the op's tangent op gives the tangents."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode

from dlop import _torch_bridge
from dlop._core import rules
from dlop.torch import _private
from dlop.torch._backward import Duals
from dlop.torch._primitive import MaybeTensor, Primitive
from dlop.torch._runtime import HAS_NATIVE_AUTOGRAD, Error, without_autocast

# PyTorch's only level. A compiled graph enters it without telling `forward_ad`, so a kernel must name it.
_LEVEL = 0


def _unpack(tensor: MaybeTensor) -> tuple[MaybeTensor, MaybeTensor]:
    if tensor is None or tensor.layout != torch.strided:
        return tensor, None
    primal, tangent = forward_ad.unpack_dual(tensor, level=_LEVEL)  # type: ignore[no-untyped-call]
    return tensor if tangent is None else primal, tangent


def is_dual(tensor: MaybeTensor) -> bool:
    if HAS_NATIVE_AUTOGRAD:
        return tensor is not None and _torch_bridge.has_tangent(tensor)
    try:
        # Unpacking makes a view, which must not enter a graph.
        with disable_proxy_modes_tracing() if get_proxy_mode() else contextlib.nullcontext():
            return _unpack(tensor)[1] is not None
    except RuntimeError:  # vmap hides a tensor's tangent, and a kernel sees it later
        return False


def _refusal(primitive: Primitive, why: str) -> Error:
    return Error(f"{primitive.name}: has no forward-mode derivative, since {why}")


def push_forward(
    primitive: Primitive, duals: Sequence[MaybeTensor], extras: Sequence[Any]
) -> list[MaybeTensor]:
    """The call's outputs, as dual tensors."""
    inputs, tangents = (list(each) for each in zip(*map(_unpack, duals), strict=True))
    form = primitive.form_index(inputs)
    handle = primitive.source._having("tangent")._handle
    written = rules.Wiring(handle, form, len(inputs), tangent=True).written

    # It writes to copies: the tangent op may read the old values, and only `copy_` writes a tangent too.
    copies = [each.clone() if at in written and each is not None else each for at, each in enumerate(inputs)]
    outputs = primitive.call(copies, extras)
    wiring = rules.Wiring(handle, form, len(inputs), len(outputs), tangent=True)
    results = outputs + [copies[at] for at in wiring.written]
    if any(map(_may_move, results)):
        results = _with_tangents(primitive, wiring, inputs, tangents, extras, results)
    for at, result in zip(wiring.written, results[len(outputs) :], strict=True):
        if (target := duals[at]) is not None and result is not None:
            target.copy_(result)
    return results[: len(outputs)]


def record_duals(
    primitive: Primitive,
    record: Callable[..., Any],
    inputs: Sequence[MaybeTensor],
    extras: Sequence[Any],
    outputs: Sequence[MaybeTensor],
) -> Sequence[MaybeTensor]:
    """The outputs of `push_forward`, whose backward then has a tangent too. Theirs has only the primals."""
    if primitive.mutates:

        def check(_: torch.Tensor) -> None:
            if any(map(is_dual, inputs)):
                raise _refusal(
                    primitive, "it writes an input and this is its backward; use torch.func.jvp of grad"
                )

        written = [
            x for x, param in zip(inputs, primitive.places(inputs)[0].params, strict=True) if param["mut"]
        ]
        for result in *outputs, *written:
            if result is not None and result.grad_fn is not None:
                result.register_hook(check)  # type: ignore[no-untyped-call]
        return outputs
    if not outputs or any(param["views"] is not None for param in primitive.forms[0]["outputs"]):
        return outputs
    primals, tangents = zip(*map(_unpack, outputs), strict=True)
    with _private.in_one_level():
        recorded: Sequence[MaybeTensor] = record(
            Duals(tuple(None if each is None else each.detach() for each in primals), tangents),
            *inputs,
            *extras,
        )
    return recorded


def _may_move(tensor: MaybeTensor) -> bool:
    return tensor is not None and (tensor.is_floating_point() or tensor.is_complex())


def _with_tangents(
    primitive: Primitive,
    wiring: rules.Wiring,
    inputs: Sequence[Any],
    tangents: Sequence[MaybeTensor],
    extras: Sequence[Any],
    results: Sequence[MaybeTensor],
) -> list[MaybeTensor]:
    for at, tangent in enumerate(tangents):
        if tangent is not None and (why := wiring.obstacle(at)):
            raise _refusal(primitive, why)
    ins, outs = primitive.places(inputs, results[: len(results) - len(wiring.written)])
    params = outs.params + [ins.params[at] for at in wiring.written]

    pools = {"input": inputs, "output": results, "tangent": tangents}
    taken = [pools[role][at] for role, at, _ in wiring.sources]
    for index, (role, at, optional) in enumerate(wiring.sources):
        if role == "tangent" and taken[index] is None and not optional and inputs[at] is not None:
            taken[index] = torch.zeros_like(inputs[at])
    derivative = primitive.derivative("tangent", primitive.form_index(inputs))
    assert derivative is not None, "its lack is an obstacle"
    wanted = [each is not None for each in results]
    with without_autocast():
        found = derivative.call(
            taken, derivative.extras_from(primitive, extras, wiring, wiring.unwanted(wanted))
        )

    moved, duals = dict(zip(wiring.targets, found, strict=True)), list(results)
    for at, (result, param) in enumerate(zip(results, params, strict=True)):
        if result is None or not _may_move(result):
            continue
        if wiring.fate(at) == "refused":
            if not param["saved"]:
                raise _refusal(primitive, f"its tangent op gives no tangent of '{param['name']}'")
            # So that a backward which reads it comes here, and is refused.
            moved[at] = torch.zeros_like(result)
        if (tangent := moved.get(at)) is not None:
            duals[at] = forward_ad.make_dual(result, tangent.expand_as(result), level=_LEVEL)  # type: ignore[no-untyped-call]
    return duals
