"""A step under torch.compile: one operator for each direction.

An operator's results may share memory with nothing, so here each is a tensor of its own. The stages travel
as a token, which is good only in the process that traced them.
"""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import torch

from dlop import _torch_bridge
from dlop._core import shapes
from dlop._core.dtypes import name_of, to_torch
from dlop._core.errors import ArgumentError
from dlop.nn._steps import bodies, obstacles
from dlop.nn._steps.lowering import Lowered, lower
from dlop.nn._steps.precision import Precision, precision_for, uses_fp8
from dlop.nn._steps.stage import (
    Stage,
    draw_key,
    make_pipeline,
    make_tape,
    one_by_one,
    only_view,
    shielded,
    written_inputs,
)
from dlop.nn._steps.unfused import Graph, Value
from dlop.torch import _private, _shapes

Tensors = list[torch.Tensor]
_SYMBOLIC = _shapes.SymInts("Sequential: the inputs' shapes do not fit the modules")
_pipelines: dict[str, tuple[Graph, _torch_bridge.Pipeline]] = {}

_library: Any = torch.library.Library("dlop", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("_step(str token, Tensor[] inputs, bool[] wanted, Tensor? key) -> Tensor[]")
_library.define(
    "_step_backward(str token, str[] dtypes, int[] ranks, SymInt[] sizes, bool[] wanted, Device device,"
    " Tensor? key, Tensor[] saved, Tensor?[] gradients) -> Tensor[]"
)


class _UnknownSizes(shapes.Algebra):
    """For asking whether the ops take some dtypes and ranks, whatever the sizes."""

    def combine(self, operation: str, a: object, b: object) -> object:
        return object()


@_private.run_while_tracing
def _register(
    source: Sequence[Any], fuse: bool, types: Sequence[tuple[torch.dtype, int]], precision: Sequence[Any]
) -> tuple[Any, ...]:
    """The token, how many outputs the pipeline has, and the fields of a Lowered. Nothing if it cannot run."""
    if torch.compiler.is_exporting():  # asked within traced code, PyTorch 2.10 says so of every compilation
        return ()
    try:
        stages, lowered = lower(
            [Stage(*each) for each in source], [each for each, _ in types], Precision(*precision), False
        )
        graph, casts = Graph(stages), dict(lowered.casts)
        given = [
            (name_of(casts.get(at, dtype)), [object() for _ in range(rank)])
            for at, (dtype, rank) in enumerate(types)
        ]
        graph.types(given, _UnknownSizes())
    except ArgumentError:
        return ()
    # Compiled code is cached on disk by the token, so it covers all that the code depends on.
    described = [(stage, _shapes.fingerprint(stage.find()._library)) for stage in stages]
    token = hashlib.sha256(ascii((described, fuse)).encode()).hexdigest()[:32]
    _pipelines[token] = graph, make_pipeline(stages, fuse)
    return token, len(graph.outputs), *lowered


def _constant(value: Any) -> Any:
    """torch.compile makes a number symbolic once it has changed. A new value must recompile instead."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, tuple):
        return tuple(_constant(item) for item in value)
    return guard_scalar(value) if isinstance(value, int | float) else value


def run(stages: tuple[Stage, ...], fuse: bool, inputs: list[Any]) -> Sequence[Any]:
    """What `Step` does, in code that torch.compile can trace."""
    x, registered = inputs[0], ()
    is_ordinary = not any(obstacles.in_tensor(each) or each.device != x.device for each in inputs)
    if obstacles.CAN_FUSE and is_ordinary and not only_view(stages) and not _private.are_transforms_active():
        precision = precision_for(x, any(stage.is_built_in("linear") for stage in stages) and uses_fp8())
        types = tuple((each.dtype, each.dim()) for each in inputs)
        registered = _register(_constant(stages), fuse, types, tuple(precision))
    if not registered and len(stages) != 1:
        return one_by_one(stages, inputs, lambda index, own: run((stages[index],), fuse, own))
    if not registered:
        return bodies.forward(stages[0], inputs, None)

    token, num_outputs, *fields = registered
    lowered = Lowered(*fields)
    inputs = shielded(lowered.cast(inputs), written_inputs(stages))
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in inputs]
    key = draw_key(x.device) if any(stage.is_random for stage in stages) else None
    outputs = list(torch.ops.dlop._step(token, inputs, wanted, key)[:num_outputs])
    for at in lowered.constants(inputs):
        outputs[at] = outputs[at].detach()
    outputs = lowered.copy_sums(inputs, outputs)
    return [outputs[at] for at in lowered.shown]


@functools.lru_cache(1024)
def _planned_values(
    token: str, types: tuple[torch.dtype, ...], wanted: tuple[bool, ...], device: torch.device
) -> Sequence[Value]:
    return _pipelines[token][1].plan(make_tape(((each, ()) for each in types), wanted, device))[1]


def _saved_values(token: str, inputs: Tensors, wanted: list[bool]) -> Sequence[Value]:
    return _planned_values(token, tuple(each.dtype for each in inputs), tuple(wanted), inputs[0].device)


def _apart(results: Iterable[torch.Tensor], given: Iterable[torch.Tensor | None]) -> Tensors:
    seen = {each.untyped_storage().data_ptr() for each in given if each is not None}
    tensors = []
    for result in results:
        storage = result.untyped_storage().data_ptr()
        tensors.append(result.clone(memory_format=torch.contiguous_format) if storage in seen else result)
        seen.add(storage)
    return tensors


def _fake_step(token: str, inputs: Tensors, wanted: list[bool], key: torch.Tensor | None) -> Tensors:
    graph = _pipelines[token][0]
    types = graph.types([(name_of(each.dtype), each.shape) for each in inputs], _SYMBOLIC)
    made = (value for value in _saved_values(token, inputs, wanted) if value not in graph.inputs)
    results = (types[value] or (name_of(inputs[0].dtype), [0]) for value in (*graph.outputs, *made))
    return [inputs[0].new_empty(shape, dtype=to_torch(dtype)) for dtype, shape in results]


def _step(token: str, inputs: Tensors, wanted: list[bool], key: torch.Tensor | None) -> Tensors:
    outputs, saved, _ = _pipelines[token][1].forward(inputs, key, wanted)
    values = _saved_values(token, inputs, wanted)
    made = (each for each, (stage, _) in zip(saved, values, strict=True) if stage >= 0)
    return _apart([*outputs, *(inputs[0].new_empty(0) if each is None else each for each in made)], inputs)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.token, tensors, ctx.wanted, key = inputs
    made = output[len(_pipelines[ctx.token][0].outputs) :]
    ctx.mark_non_differentiable(*made)
    ctx.values, remaining = _saved_values(ctx.token, tensors, ctx.wanted), iter(made)
    ctx.save_for_backward(
        key, *(tensors[index] if stage < 0 else next(remaining) for stage, index in ctx.values)
    )
    ctx.set_materialize_grads(False)
    ctx.types = [(name_of(each.dtype), each.shape) for each in tensors]
    ctx.device = tensors[0].device


def _backward(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[Any, ...]:
    graph, (key, *saved) = _pipelines[ctx.token][0], ctx.saved_tensors
    gradients = gradients[: len(graph.outputs)]
    if all(gradients[at] is None for at in graph.last_outputs):
        kept = {value: saved[at] for value, at in graph.kept(ctx.wanted, ctx.values)}
        types, given = (
            graph.types(ctx.types, _SYMBOLIC),
            list(zip(graph.outputs, gradients, strict=True)),
        )
        return None, graph.backward(types, ctx.wanted, kept, given, key), None, None
    dtypes, ranks = [dtype for dtype, _ in ctx.types], [len(shape) for _, shape in ctx.types]
    sizes = [size for _, shape in ctx.types for size in shape]
    arguments = ctx.token, dtypes, ranks, sizes, ctx.wanted, ctx.device
    results = iter(torch.ops.dlop._step_backward(*arguments, key, saved, gradients))
    return None, [next(results) if is_wanted else None for is_wanted in ctx.wanted], None, None


def _types(dtypes: list[str], ranks: list[int], sizes: list[int]) -> list[tuple[str, list[int]]]:
    remaining = iter(sizes)
    return [
        (dtype, [next(remaining) for _ in range(rank)]) for dtype, rank in zip(dtypes, ranks, strict=True)
    ]


def _fake_step_backward(token: str, *arguments: Any) -> Tensors:
    types, wanted, device = _types(*arguments[:3]), *arguments[3:5]
    return [
        torch.empty(shape, dtype=to_torch(name), device=device) for name, shape in compress(types, wanted)
    ]


def _step_backward(token: str, *arguments: Any) -> Tensors:
    types, (wanted, device, key, saved, gradients) = _types(*arguments[:3]), arguments[3:]
    tape = make_tape(types, wanted, device)
    results = _pipelines[token][1].backward(tape, tuple(gradients), key, list(saved))
    filled = [
        torch.zeros(shape, dtype=to_torch(name), device=device) if each is None else each
        for each, (name, shape) in compress(zip(results, types, strict=True), wanted)
    ]
    return _apart(filled, [*saved, *gradients])


for _name, _real, _fake in (
    ("_step", _step, _fake_step),
    ("_step_backward", _step_backward, _fake_step_backward),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dlop::{_name}", _fake, lib=_library)
torch.library.register_autograd("dlop::_step", _backward, setup_context=_setup_context, lib=_library)
