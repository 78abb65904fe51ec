"""A fused step under torch.compile: one operator for each direction.

An operator's results may share memory with nothing, so here each is a tensor of its own. The stages travel
as a token, which is good only in the process that traced them.
"""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from dlop import _torch_bridge
from dlop._core.dtypes import name_of, to_torch
from dlop.nn._stage import STANDARD_ADDRESS, Stage, make_pipeline
from dlop.torch import _registry, _shapes
from dlop.torch._primitive import Primitive
from dlop.torch._private import run_while_tracing as _run_while_tracing
from dlop.torch._runtime import HAS_NATIVE_AUTOGRAD, Error

Tensors = list[torch.Tensor]
_pipelines: dict[str, tuple[tuple[Stage, ...], _torch_bridge.Pipeline]] = {}

_library: Any = torch.library.Library("dlop", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("_step(str token, Tensor[] inputs, bool[] wanted, Tensor? key) -> Tensor[]")
_library.define(
    "_step_backward(str token, str[] dtypes, int[] ranks, SymInt[] sizes, bool[] wanted, Device device,"
    " Tensor? key, Tensor[] saved, Tensor?[] gradients) -> Tensor[]"
)


def tape(
    inputs: Iterable[tuple[Any, Sequence[int], bool]], device: torch.device, key: Any
) -> _torch_bridge.Tape:
    described = [(name_of(dtype), shape, wanted) for dtype, shape, wanted in inputs]
    return _torch_bridge.Tape(described, (device.index or 0) if device.type == "cuda" else None, key)


@_run_while_tracing
def _register(stages: Sequence[Sequence[Any]], fuse: bool) -> tuple[str, int]:
    """The token, and how many outputs the pipeline has."""
    typed = tuple(Stage(*stage) for stage in stages)
    pipeline = make_pipeline(typed, [], fuse)
    # Compiled code is cached on disk by the token, so it covers all that the code depends on.
    described = [(stage[:3], _shapes._fingerprint(stage.find()._library)) for stage in typed]
    addresses = [stage.library for stage in typed if stage.library != STANDARD_ADDRESS]
    token = hashlib.sha256(ascii((described, addresses, fuse)).encode()).hexdigest()[:32]
    _pipelines[token] = typed, pipeline
    return token, _num_outputs(typed)


def _num_outputs(stages: Sequence[Stage]) -> int:
    shown = sum(not param["saved"] for stage in stages for param in stage.find()._forms[0]["outputs"])
    return shown - len(stages) + 1


def _constant(value: Any) -> Any:
    """torch.compile makes a number symbolic once it has changed. A new value must recompile instead."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, tuple):
        return tuple(_constant(item) for item in value)
    return guard_scalar(value) if isinstance(value, int | float) else value


@_run_while_tracing
def _is_exporting() -> bool:
    """Asked within traced code, PyTorch 2.10 says so of every compilation."""
    return torch.compiler.is_exporting()


def can_fuse(x: torch.Tensor, extras: Sequence[torch.Tensor]) -> bool:
    plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in (x, *extras))
    transformed = torch._C._are_functorch_transforms_active()
    return HAS_NATIVE_AUTOGRAD and plain and not transformed and not _is_exporting()


def forward(stages: tuple[Stage, ...], fuse: bool, inputs: Tensors, key: torch.Tensor | None) -> Tensors:
    token, num_outputs = _register(_constant(stages), fuse)
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in inputs]
    results: Tensors = torch.ops.dlop._step(token, inputs, wanted, key)
    return results[:num_outputs]


@functools.lru_cache(1024)
def _planned_sources(
    token: str, types: tuple[tuple[torch.dtype, tuple[()], bool], ...], device: torch.device
) -> Sequence[tuple[int, int]]:
    return _pipelines[token][1].plan(tape(types, device, None))[1]


def _saved_sources(token: str, inputs: Tensors, wanted: list[bool]) -> Sequence[tuple[int, int]]:
    types = tuple((each.dtype, (), is_wanted) for each, is_wanted in zip(inputs, wanted, strict=True))
    return _planned_sources(token, types, inputs[0].device)


def _apart(results: Iterable[torch.Tensor], given: Iterable[torch.Tensor | None]) -> Tensors:
    seen = {each.untyped_storage()._cdata for each in given if each is not None}
    tensors = []
    for result in results:
        storage = result.untyped_storage()._cdata
        tensors.append(result.clone(memory_format=torch.contiguous_format) if storage in seen else result)
        seen.add(storage)
    return tensors


def _primitive(stage: Stage) -> Primitive:
    return _registry.registration_of(stage.find()._library).primitives[stage.op]


def _fake_step(token: str, inputs: Tensors, wanted: list[bool], key: torch.Tensor | None) -> Tensors:
    x, *others = inputs
    made, extra_outputs = [], []
    for stage in _pipelines[token][0]:
        form = stage.find()._forms[0]
        tensors = [x, *(None if name is None else others.pop(0) for name in stage.operands)]
        named = dict(stage.attributes)
        extras = [named.get(each["name"], each["default"]) for each in form["attributes"]]
        shapes = [None if each is None else each.shape for each in tensors]
        made.append(_shapes.infer(_primitive(stage), tensors, shapes, [*extras, 0]))
        shown: list[Any] = [
            each for each, param in zip(made[-1], form["outputs"], strict=True) if not param["saved"]
        ]
        x, *branches = shown
        extra_outputs += branches
    saved = [made[stage][index] for stage, index in _saved_sources(token, inputs, wanted) if stage >= 0]
    return [
        x.new_empty(0) if each is None else torch.empty_like(each) for each in (x, *extra_outputs, *saved)
    ]


def _step(token: str, inputs: Tensors, wanted: list[bool], key: torch.Tensor | None) -> Tensors:
    pipeline = _pipelines[token][1]
    result = pipeline.forward(inputs, key, wanted)
    if result is None:
        raise Error("Sequential: a compiled step takes only plain tensors")
    outputs, saved, _, _ = result
    made = [
        each
        for each, (stage, _) in zip(saved, _saved_sources(token, inputs, wanted), strict=True)
        if stage >= 0
    ]
    return _apart([*outputs, *(inputs[0].new_empty(0) if each is None else each for each in made)], inputs)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.token, tensors, ctx.wanted, key = inputs
    ctx.num_outputs = _num_outputs(_pipelines[ctx.token][0])
    made = iter(output[ctx.num_outputs :])
    sources = _saved_sources(ctx.token, tensors, ctx.wanted)
    ctx.save_for_backward(key, *(tensors[index] if stage < 0 else next(made) for stage, index in sources))
    ctx.mark_non_differentiable(*output[ctx.num_outputs :])
    ctx.set_materialize_grads(False)
    ctx.dtypes = [name_of(each.dtype) for each in tensors]
    ctx.shapes = [each.shape for each in tensors]
    ctx.device = tensors[0].device


def _backward(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[Any, ...]:
    key, *saved = ctx.saved_tensors
    ranks, sizes = [len(shape) for shape in ctx.shapes], [size for shape in ctx.shapes for size in shape]
    arguments = ctx.token, ctx.dtypes, ranks, sizes, ctx.wanted, ctx.device
    results = iter(torch.ops.dlop._step_backward(*arguments, key, saved, gradients[: ctx.num_outputs]))
    return None, [next(results) if is_wanted else None for is_wanted in ctx.wanted], None, None


def _types(
    dtypes: list[str], ranks: list[int], sizes: list[int], wanted: list[bool]
) -> list[tuple[str, list[int], bool]]:
    remaining = iter(sizes)
    return list(zip(dtypes, [[next(remaining) for _ in range(rank)] for rank in ranks], wanted, strict=True))


def _fake_step_backward(token: str, *arguments: Any) -> Tensors:
    types, device = _types(*arguments[:4]), arguments[4]
    return [
        torch.empty(shape, dtype=to_torch(name), device=device) for name, shape, wanted in types if wanted
    ]


def _step_backward(token: str, *arguments: Any) -> Tensors:
    types, (device, key, saved, gradients) = _types(*arguments[:4]), arguments[4:]
    results = _pipelines[token][1].backward(tape(types, device, key), tuple(gradients), (), list(saved))
    if results is None:
        raise Error("Sequential: a compiled step takes only plain gradients")
    wanted = [
        torch.zeros(shape, dtype=to_torch(name), device=device) if each is None else each
        for each, (name, shape, is_wanted) in zip(results, types, strict=True)
        if is_wanted
    ]
    return _apart(wanted, [*saved, *gradients])


for _name, _real, _fake in (
    ("_step", _step, _fake_step),
    ("_step_backward", _step_backward, _fake_step_backward),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dlop::{_name}", _fake, lib=_library)
torch.library.register_autograd("dlop::_step", _backward, setup_context=_setup_context, lib=_library)
