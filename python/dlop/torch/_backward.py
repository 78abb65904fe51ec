"""An op's node in the autograd graph.

A backward runs as an operator of its own, so it can be compiled, mapped and differentiated in turn. The
engine sums the gradient of an input that was broadcast.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction

from dlop._variadic import positions, spread
from dlop.torch._primitive import LAYOUTS, MaybeTensor, Primitive
from dlop.torch._public import bit_mask
from dlop.torch._runtime import Error


def _refuse(grad: torch.Tensor, message: str) -> torch.Tensor:
    raise Error(message)


# Compiling traces a backward whether or not it will run, so the refusal is an operator.
_library = torch.library.Library("dlop", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("_refuse_gradient(Tensor grad, str message) -> Tensor")  # type: ignore[no-untyped-call]
torch.library.impl("dlop::_refuse_gradient", "default", _refuse, lib=_library)
torch.library.register_fake(
    "dlop::_refuse_gradient", lambda grad, _: torch.empty((), device=grad.device), lib=_library
)


def refused(grads: Sequence[MaybeTensor], shape: Sequence[int], message: str) -> MaybeTensor:
    """A gradient that raises as soon as it is really computed."""
    grad = next((grad for grad in grads if grad is not None), None)
    return None if grad is None else torch.ops.dlop._refuse_gradient(grad.detach(), message).expand(shape)


class Node(_SingleLevelFunction):
    """Unlike an autograd.Function, it works within one level of torch.func, as a built-in's node does."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def _picker(places: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """An itemgetter that gives a tuple even for one place, or none."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Wiring:
    """How the backward of one form gets its inputs, for a call with so many inputs and outputs."""

    def __init__(self, primitive: Primitive, form_index: int, num_inputs: int, num_outputs: int) -> None:
        self.name = primitive.name
        self.form = form = primitive.forms[form_index]
        self.backward = None if form["backward"] is None else primitive.siblings[form["backward"]]
        self.num_inputs = num_inputs
        self.sources = [
            (role, position)
            for role, index in form["backward_inputs"]
            for position in (
                positions(form["inputs"], index, num_inputs)
                if role == "input"
                else positions(form["outputs"], index, num_outputs)
            )
        ]
        self.targets = [positions(form["inputs"], index, num_inputs) for index in form["backward_outputs"]]
        names = [attribute["name"] for attribute in form["attributes"]]
        taken = self.backward.forms[0]["attributes"] if self.backward else []
        self.attributes = [names.index(attribute["name"]) for attribute in taken]
        # Positions among the outputs, inputs and extras, laid end to end.
        saved = [at + num_outputs * (role == "input") for role, at in self.sources if role != "grad"]
        if primitive.is_random:
            saved.append(num_outputs + num_inputs + primitive.num_attributes)
        self.pick_saved = _picker(saved)

        self.unserved = sorted(set(range(num_inputs)).difference(*self.targets))
        outputs = spread(form["outputs"], num_outputs)
        unread = [at for at in range(num_outputs) if self.backward and ("grad", at) not in self.sources]
        self.constant = [at for at in unread if not outputs[at]["saved"]]
        self.hidden = [at for at in unread if outputs[at]["saved"]]
        self.needs_types = num_outputs > 1 or bool(self.unserved or unread)

    def save_types(self, ctx: Any, outputs: Sequence[MaybeTensor], arguments: Sequence[Any]) -> None:
        """What it takes to make a gradient of zeros, or one that is refused."""
        ctx.mark_non_differentiable(*(outputs[at] for at in self.constant if outputs[at] is not None))
        ctx.types = [None if each is None else (each.shape, each.dtype, each.device) for each in outputs]
        inputs = arguments[: self.num_inputs]
        ctx.shapes = [None if tensor is None else tensor.shape for tensor in inputs]

    def gradients(self, ctx: Any, grads: Sequence[MaybeTensor]) -> list[MaybeTensor]:
        needed = ctx.needs_input_grad[1:]
        results: list[MaybeTensor] = [None] * len(needed)
        if all(grad is None for grad in grads):
            return results
        for at in self.unserved:
            if needed[at]:
                name = spread(self.form["inputs"], self.num_inputs)[at]["name"]
                why = "its backward gives it no gradient" if self.backward else "the op has no backward"
                message = f"{self.name}: cannot differentiate with respect to '{name}', since {why}"
                results[at] = refused(grads, ctx.shapes[at], message)
        wanted = [any(needed[at] for at in target) for target in self.targets]
        if self.backward is None or not any(wanted):
            return results

        served = [at for target in self.targets for at in target]
        # Only a second derivative reaches a saved output, through the backward that reads it.
        if hidden := [grads[at] for at in self.hidden if grads[at] is not None]:
            message = (
                f"{self.name}: has no second derivative, since its backward takes no saved output's gradient"
            )
            computed = [refused(hidden, ctx.shapes[at], message) if needed[at] else None for at in served]
        else:
            computed = self._run(self.backward, ctx, grads, wanted)
        for at, grad in zip(served, computed, strict=True):
            results[at] = grad if needed[at] else None
        return results

    def _run(
        self, backward: Primitive, ctx: Any, grads: Sequence[MaybeTensor], wanted: Sequence[bool]
    ) -> list[MaybeTensor]:
        form = backward.forms[0]
        saved = iter(ctx.saved_tensors)
        inputs = []
        for (role, at), param in zip(self.sources, spread(form["inputs"], len(self.sources)), strict=True):
            tensor = grads[at] if role == "grad" else next(saved)
            if role == "grad" and tensor is None and not param["optional"] and ctx.types[at] is not None:
                shape, dtype, device = ctx.types[at]
                tensor = torch.zeros((), dtype=dtype, device=device).expand(shape)
            if role == "grad" and tensor is not None and len(backward.forms) == 1:
                tensor = _in_format(tensor, param["format"])
            inputs.append(tensor)

        extras = [ctx.extras[at] for at in self.attributes]
        if backward.is_random:
            extras += [next(saved), ctx.extras[len(self.form["attributes"]) + 1]]
        if backward.takes_unwanted:
            pairs = zip(form["outputs"], wanted, strict=True)
            extras.append(bit_mask([param["optional"] and not is_wanted for param, is_wanted in pairs]))
        with torch._C._DisableAutocast():
            return backward.call(inputs, extras)


def _in_format(grad: torch.Tensor, format: str) -> torch.Tensor:
    """A gradient comes in whatever layout the operators downstream chose."""
    if grad.layout == LAYOUTS[format]:
        return grad
    dense = grad.to_dense()
    return dense if format == "dense" else dense.to_sparse_csr() if format == "csr" else dense.to_sparse(1)


def make_recorder(primitive: Primitive) -> Any:
    """A function that adds a call to the graph, once it has run.

    It takes `(outputs, *inputs, *extras)`, all spread out, and returns the outputs as a tuple.
    """
    wiring_for = functools.lru_cache(64)(functools.partial(Wiring, primitive))
    num_extras = primitive.num_extras
    varies = primitive.is_variadic or len(primitive.forms) > 1
    # Made at first use, since the backward may be registered after its forward.
    fixed: Wiring | None = None

    def forward(ctx: Any, outputs: tuple[MaybeTensor, ...], *arguments: Any) -> tuple[MaybeTensor, ...]:
        nonlocal fixed
        if (wiring := fixed) is None:
            count = len(arguments) - num_extras
            wiring = wiring_for(primitive.form_index(arguments[:count]), count, len(outputs))
            if varies:
                ctx.wiring = wiring
            else:
                fixed = wiring
        ctx.materialize_grads = False
        ctx.to_save = wiring.pick_saved(outputs + arguments)
        if num_extras:
            ctx.extras = arguments[-num_extras:]
        if wiring.needs_types:
            wiring.save_types(ctx, outputs, arguments)
        return outputs

    def backward(ctx: Any, *grads: MaybeTensor) -> tuple[MaybeTensor, ...]:
        return None, *(fixed or ctx.wiring).gradients(ctx, grads)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node: Any = type(primitive.name, (Node,), methods)
    return node.apply
