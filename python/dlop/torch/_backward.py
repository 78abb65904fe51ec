"""An op's node in the autograd graph.

A backward runs as an operator of its own, so it can be compiled, mapped and differentiated in turn. The
engine sums the gradient of an input that was broadcast.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dlop._core import rules
from dlop.torch import _private
from dlop.torch._primitive import LAYOUTS, MaybeTensor, Primitive
from dlop.torch._runtime import Error, without_autocast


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


def _picker(places: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """An itemgetter that gives a tuple even for one place, or none."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


@dataclass
class Writes:
    """Stands for the outputs of a call that wrote to inputs. Both others are by the inputs' positions."""

    outputs: tuple[MaybeTensor, ...]
    followed: list[int]  # those whose new values are results of the node too
    before: dict[int, torch.Tensor]  # the old values that the backward takes


@dataclass
class Duals:
    """Stands for the outputs of a call in forward mode, so that what the node saves has its tangents."""

    outputs: tuple[MaybeTensor, ...]
    tangents: tuple[MaybeTensor, ...]


class _Plan:
    """One form's wiring, for a call with so many tensors, in autograd's terms."""

    def __init__(self, primitive: Primitive, form: int, num_inputs: int, num_outputs: int) -> None:
        self.forward, self.name, self.num_inputs = primitive, primitive.name, num_inputs
        self.wiring = wiring = rules.Wiring(
            primitive.source._having("backward")._handle, form, num_inputs, num_outputs
        )
        self.sources, self.targets, self.written = wiring.sources, wiring.targets, wiring.written
        self.backward = primitive.derivative("backward", form)
        self.key = primitive.num_attributes
        inputs, _ = rules.places(primitive.handle, form, num_inputs)
        self.refusals = {
            at: f"{self.name}: cannot differentiate with respect to '{param['name']}', since {why}"
            for at, param in enumerate(inputs.params)
            if (why := wiring.obstacle(at))
        }
        fates = [wiring.fate(at) for at in range(num_outputs)]
        num_results = num_outputs + len(self.written)
        self.constant = [at for at, fate in enumerate(fates) if fate == "dropped"]
        self.hidden = [at for at, fate in enumerate(fates) if fate == "refused"]
        self.needs_types = num_results > 1 or bool(self.refusals or self.constant or self.hidden)

        # Positions among the results, inputs and extras, laid end to end.
        saved = [at + num_results * (role == "input") for role, at, _ in self.sources if role != "grad"]
        self.pick_saved = _picker(saved + [num_results + num_inputs + self.key] * primitive.is_random)
        self.unwanted = functools.lru_cache(16)(wiring.unwanted)
        self.skipped = functools.lru_cache(16)(self._skipped)
        self.may_skip = bool(self.skipped((False,) * num_inputs))

    def _skipped(self, needed: tuple[bool, ...]) -> list[int]:
        """Which of the saved tensors the backward will not read."""
        pairs = zip(self.sources, self.wiring.reads(self.unwanted(needed)), strict=True)
        return [
            at
            for at, is_read in enumerate(read for source, read in pairs if source[0] != "grad")
            if not is_read
        ]

    def without_skipped(self, ctx: Any, saved: Sequence[MaybeTensor]) -> list[MaybeTensor]:
        kept = list(saved)
        ctx.blanks = {}
        for at in self.skipped(ctx.needs_input_grad[1:]):
            if (tensor := kept[at]) is not None and tensor.layout == torch.strided:
                ctx.blanks[at], kept[at] = _type_of(tensor), None
        return kept

    def save_types(self, ctx: Any, outputs: Sequence[MaybeTensor], arguments: Sequence[Any]) -> None:
        """What it takes to make a gradient of zeros, or one that is refused."""
        ctx.mark_non_differentiable(*(outputs[at] for at in self.constant if outputs[at] is not None))
        ctx.types = [None if each is None else _type_of(each) for each in outputs]
        ctx.shapes = [None if tensor is None else tensor.shape for tensor in arguments[: self.num_inputs]]

    def record_writes(
        self, ctx: Any, writes: Writes, arguments: tuple[Any, ...]
    ) -> tuple[tuple[Any, ...], ...]:
        """The call's results, its arguments as they were, and the node's outputs."""
        results = writes.outputs + tuple(arguments[at] for at in self.written)
        dirty = tuple(arguments[at] for at in writes.followed)
        ctx.mark_dirty(*dirty)
        ctx.followed = writes.followed
        return (
            results,
            tuple(writes.before.get(at, each) for at, each in enumerate(arguments)),
            writes.outputs + dirty,
        )

    def by_result(self, ctx: Any, grads: Sequence[MaybeTensor]) -> list[MaybeTensor]:
        count = len(grads) - len(ctx.followed)
        reached = dict(zip(ctx.followed, grads[count:], strict=True))
        return [*grads[:count], *map(reached.get, self.written)]

    def gradients(self, ctx: Any, grads: Sequence[MaybeTensor]) -> list[MaybeTensor]:
        grads = self.by_result(ctx, grads) if self.written else grads
        needed = ctx.needs_input_grad[1:]
        results: list[MaybeTensor] = [None] * len(needed)
        if all(grad is None for grad in grads):
            return results
        for at, message in self.refusals.items():
            if needed[at]:
                results[at] = refused(grads, ctx.shapes[at], message)
        if self.backward is None or not any(needed[at] for at in self.targets):
            return results

        if hidden := [grads[at] for at in self.hidden if grads[at] is not None]:
            message = (
                f"{self.name}: has no second derivative, since its backward takes no saved output's gradient"
            )
            computed = [
                refused(hidden, ctx.shapes[at], message) if needed[at] else None for at in self.targets
            ]
        else:
            computed = self._run(self.backward, ctx, grads, needed)
        for at, grad in zip(self.targets, computed, strict=True):
            results[at] = grad if needed[at] else None
        return results

    def _run(
        self, backward: Primitive, ctx: Any, grads: Sequence[MaybeTensor], needed: tuple[bool, ...]
    ) -> list[MaybeTensor]:
        kept = list(ctx.saved_tensors)
        for at, (shape, dtype, device) in ctx.blanks.items() if self.may_skip else ():
            # The backward's own backward may read it, and multiply it by zero.
            make = torch.zeros if torch.is_grad_enabled() else torch.empty
            kept[at] = make(shape, dtype=dtype, device=device)
        saved = iter(kept)
        params = rules.places(backward.handle, 0, len(self.sources))[0].params
        inputs = []
        for (role, at, optional), param in zip(self.sources, params, strict=True):
            tensor = grads[at] if role == "grad" else next(saved)
            if role == "grad" and tensor is None and not optional and ctx.types[at] is not None:
                shape, dtype, device = ctx.types[at]
                tensor = torch.zeros((), dtype=dtype, device=device).expand(shape)
            if role == "grad" and tensor is not None and len(backward.forms) == 1:
                tensor = _in_format(tensor, param["format"])
            inputs.append(tensor)

        extras = list(ctx.extras) if self.forward.num_extras else []
        if self.forward.is_random:
            extras[self.key] = next(saved)
        extras = backward.extras_from(self.forward, extras, self.wiring, self.unwanted(needed))
        with without_autocast():
            return backward.call(inputs, extras)


def _type_of(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _in_format(grad: torch.Tensor, format: str) -> torch.Tensor:
    """A gradient comes in whatever layout the operators downstream chose."""
    if grad.layout == LAYOUTS[format]:
        return grad
    dense = grad.to_dense()
    return dense if format == "dense" else dense.to_sparse_csr() if format == "csr" else dense.to_sparse(1)


def make_recorder(primitive: Primitive) -> Any:
    """A function that adds a call to the graph, once it has run.

    It takes `(outputs, *inputs, *extras)`, all spread out, and returns the outputs as a tuple. For an op
    that writes, `outputs` is a Writes, and the inputs that it follows are returned too.
    """
    plan_for = functools.lru_cache(64)(functools.partial(_Plan, primitive))
    num_extras = primitive.num_extras
    varies = len(primitive.forms) > 1 or any(
        param["variadic"] for param in (*primitive.forms[0]["inputs"], *primitive.forms[0]["outputs"])
    )
    mutates = primitive.mutates
    # Made at first use, since the backward may be registered after its forward.
    fixed: _Plan | None = None

    def forward(ctx: Any, outputs: Any, *arguments: Any) -> Any:
        nonlocal fixed
        if type(outputs) is Duals:
            ctx.tangents, outputs = outputs.tangents, outputs.outputs
        if (plan := fixed) is None:
            count = len(arguments) - num_extras
            plan = plan_for(
                primitive.form_index(arguments[:count]), count, len(outputs.outputs if mutates else outputs)
            )
            if varies:
                ctx.plan = plan
            else:
                fixed = plan
        ctx.set_materialize_grads(False)
        results = outputs
        if mutates:
            results, arguments, outputs = plan.record_writes(ctx, outputs, arguments)
        saved = plan.pick_saved(results + arguments)
        ctx.save_for_backward(*(plan.without_skipped(ctx, saved) if plan.may_skip else saved))
        if num_extras:
            ctx.extras = arguments[-num_extras:]
        if plan.needs_types:
            plan.save_types(ctx, results, arguments)
        return outputs

    def backward(ctx: Any, *grads: MaybeTensor) -> tuple[MaybeTensor, ...]:
        return None, *(fixed or ctx.plan).gradients(ctx, grads)

    def jvp(ctx: Any, *_: MaybeTensor) -> Any:
        return vars(ctx).pop("tangents")

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    node: Any = type(primitive.name, (_private.Node,), methods)
    return node.apply
