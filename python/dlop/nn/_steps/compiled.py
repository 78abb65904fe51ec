"""A step under torch.compile: one operator for each direction.

An operator's results may share memory with nothing, so here each is a tensor of its own. The stages travel
as a token, which is good only in the process that traced them.
"""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch

from dlop import _torch_bridge
from dlop._core import rules, shapes
from dlop._core.dtypes import name_of, to_torch
from dlop._core.errors import ArgumentError
from dlop.nn._steps import bodies, obstacles
from dlop.nn._steps.lowering import Lowered, lower
from dlop.nn._steps.precision import Precision, precision_for, uses_fp8
from dlop.nn._steps.stage import (
    Changed,
    Pipelines,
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

_library: Any = torch.library.Library("dlop", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "_step(str token, Tensor? numbers, Tensor[] inputs, bool[] wanted, Tensor? key) -> Tensor[]",
    tags=[torch.Tag.needs_exact_strides],
)
_library.define(
    "_step_backward(str token, Tensor? numbers, str[] dtypes, int[] ranks, SymInt[] sizes, bool[] wanted,"
    " Device device, Tensor? key, Tensor[] saved, Tensor?[] gradients) -> Tensor[]"
)


class _Slot(NamedTuple):
    """Stands for an attribute that is the item `at` of an operator's `numbers`."""

    at: int
    first: float


class _Traced:
    """A step's lowered stages. Results of the rank `last_rank` have their channels last."""

    def __init__(self, stages: tuple[Stage, ...], fuse: bool, last_rank: int | None) -> None:
        self._stages, self._fuse, self._last_rank = stages, fuse, last_rank
        self._earlier: Pipelines = {}
        self.graph = Graph(_filled(stages, None))
        self._pipeline = make_pipeline(_filled(stages, None), fuse, self._earlier)

    def pipeline(self, numbers: torch.Tensor | None) -> _torch_bridge.Pipeline:
        if numbers is None:
            return self._pipeline
        return make_pipeline(_filled(self._stages, numbers.tolist()), self._fuse, self._earlier)

    def memory_format(self, rank: int) -> torch.memory_format:
        return _CHANNELS_LAST[rank] if rank == self._last_rank else torch.contiguous_format

    def empty(self, dtype: str, shape: Sequence[Any], device: torch.device) -> torch.Tensor:
        order = self.memory_format(len(shape))
        return torch.empty(shape, dtype=to_torch(dtype), device=device, memory_format=order)

    def apart(self, results: Iterable[torch.Tensor], given: Iterable[torch.Tensor | None]) -> Tensors:
        """The results, each in memory of its own, and laid out as `empty` has told the compiler."""
        seen = {each.untyped_storage().data_ptr() for each in given if each is not None}
        tensors = []
        for result in results:
            storage, order = result.untyped_storage().data_ptr(), self.memory_format(result.dim())
            lay_out = result.clone if storage in seen else result.contiguous
            tensors.append(lay_out(memory_format=order))
            seen.add(storage)
        return tensors


_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_steps: dict[str, _Traced] = {}


def _filled(stages: Sequence[Stage], numbers: list[float] | None) -> tuple[Stage, ...]:
    def value(x: Any) -> Any:
        return x if not isinstance(x, _Slot) else x.first if numbers is None else type(x.first)(numbers[x.at])

    return tuple(
        each._replace(attributes=tuple((n, value(x)) for n, x in each.attributes)) for each in stages
    )


class _UnknownSizes(shapes.Algebra):
    """For asking whether the ops take some dtypes and ranks, whatever the sizes."""

    def combine(self, operation: str, a: object, b: object) -> object:
        return object()


@_private.run_while_tracing
def _register(
    source: Sequence[Any],
    changing: Sequence[tuple[int, str]],
    fuse: bool,
    types: Sequence[tuple[torch.dtype, int]],
    has_channels_last: bool,
    precision: Sequence[Any],
) -> tuple[Any, ...]:
    """The token, how many outputs the pipeline has, and the fields of a Lowered. Nothing if it cannot run."""
    if torch.compiler.is_exporting():  # asked within traced code, PyTorch 2.10 says so of every compilation
        return ()
    marked = [Stage(*each) for each in source]
    for at, (index, name) in enumerate(changing):
        attributes = dict(marked[index].attributes)
        attributes[name] = _Slot(at, attributes[name])
        marked[index] = marked[index]._replace(attributes=tuple(attributes.items()))
    try:
        stages, lowered = lower(marked, [each for each, _ in types], Precision(*precision), False)
        keeps_order = has_channels_last and all(rules.keeps_order(each.find()._handle) for each in stages)
        traced, casts = _Traced(stages, fuse, types[0][1] if keeps_order else None), dict(lowered.casts)
        given = [
            (name_of(casts.get(at, dtype)), [object() for _ in range(rank)])
            for at, (dtype, rank) in enumerate(types)
        ]
        traced.graph.types(given, _UnknownSizes())
    except ArgumentError:
        return ()
    # Compiled code is cached on disk by the token, so it covers all that the code depends on.
    described = [(stage, _shapes.fingerprint(stage.find()._library)) for stage in stages]
    token = hashlib.sha256(ascii((described, fuse, keeps_order and types[0][1])).encode()).hexdigest()[:32]
    _steps[token] = traced
    return token, len(traced.graph.outputs), *lowered


def _with_numbers(stage: Stage, which: str) -> Stage:
    attributes = [(n, getattr(x, which) if isinstance(x, Changed) else x) for n, x in stage.attributes]
    return Stage(stage.op, tuple(attributes), *stage[2:])


def with_latest_numbers(stage: Stage) -> Stage:
    return _with_numbers(stage, "value")


def _has_channels_last(x: torch.Tensor) -> bool:
    order = _CHANNELS_LAST.get(x.dim())
    return order is not None and not x.is_contiguous() and x.is_contiguous(memory_format=order)


def _constant(value: Any) -> Any:
    """torch.compile makes a number symbolic once it has changed. A new value must recompile instead."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, tuple):
        return tuple(_constant(item) for item in value)
    return guard_scalar(value) if isinstance(value, int | float) else value


def run(stages: tuple[Stage, ...], fuse: bool, inputs: list[Any]) -> Sequence[Any]:
    """What `Step` does, in code that torch.compile can trace."""
    x, registered = inputs[0], ()
    changing = [
        (index, name, value)
        for index, stage in enumerate(stages)
        for name, value in stage.attributes
        if isinstance(value, Changed)
    ]
    is_ordinary = not any(obstacles.in_tensor(each) or each.device != x.device for each in inputs)
    if obstacles.CAN_FUSE and is_ordinary and not only_view(stages) and not _private.are_transforms_active():
        precision = precision_for(x, any(stage.is_built_in("linear") for stage in stages) and uses_fp8())
        types = tuple((each.dtype, each.dim()) for each in inputs)
        first = _constant(tuple([_with_numbers(stage, "first") for stage in stages]))
        places = tuple([(index, name) for index, name, _ in changing])
        registered = _register(first, places, fuse, types, _has_channels_last(x), tuple(precision))
    if not registered and len(stages) != 1:
        return one_by_one(stages, inputs, lambda index, own: run((stages[index],), fuse, own))
    if not registered:
        return bodies.forward(with_latest_numbers(stages[0]), inputs, None)

    token, num_outputs, *fields = registered
    lowered = Lowered(*fields)
    inputs = shielded(lowered.cast(inputs), written_inputs(stages))
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in inputs]
    key = draw_key(x.device) if any(stage.is_random for stage in stages) else None
    numbers = torch.stack([value.tensor for _, _, value in changing]) if changing else None
    outputs = list(torch.ops.dlop._step(token, numbers, inputs, wanted, key)[:num_outputs])
    for at in lowered.constants(inputs):
        outputs[at] = outputs[at].detach()
    outputs = lowered.copy_sums(inputs, outputs)
    return [outputs[at] for at in lowered.shown]


@functools.lru_cache(1024)
def _planned_values(
    token: str, types: tuple[torch.dtype, ...], wanted: tuple[bool, ...], device: torch.device
) -> Sequence[Value]:
    return _steps[token].pipeline(None).plan(make_tape(((each, ()) for each in types), wanted, device))[1]


def _saved_values(token: str, inputs: Tensors, wanted: list[bool]) -> Sequence[Value]:
    return _planned_values(token, tuple(each.dtype for each in inputs), tuple(wanted), inputs[0].device)


def _fake_step(token: str, numbers: object, inputs: Tensors, wanted: list[bool], key: object) -> Tensors:
    step = _steps[token]
    types = step.graph.types([(name_of(each.dtype), each.shape) for each in inputs], _SYMBOLIC)
    made = (value for value in _saved_values(token, inputs, wanted) if value not in step.graph.inputs)
    results = (types[value] or (name_of(inputs[0].dtype), [0]) for value in (*step.graph.outputs, *made))
    return [step.empty(dtype, shape, inputs[0].device) for dtype, shape in results]


def _step(token: str, numbers: Any, inputs: Tensors, wanted: list[bool], key: object) -> Tensors:
    step = _steps[token]
    outputs, saved, _ = step.pipeline(numbers).forward(inputs, key, wanted)
    values = _saved_values(token, inputs, wanted)
    made = (each for each, (stage, _) in zip(saved, values, strict=True) if stage >= 0)
    return step.apart([*outputs, *(inputs[0].new_empty(0) if x is None else x for x in made)], inputs)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.token, numbers, tensors, ctx.wanted, key = inputs
    made = output[len(_steps[ctx.token].graph.outputs) :]
    ctx.mark_non_differentiable(*made)
    ctx.values, remaining = _saved_values(ctx.token, tensors, ctx.wanted), iter(made)
    ctx.save_for_backward(
        numbers, key, *(tensors[index] if stage < 0 else next(remaining) for stage, index in ctx.values)
    )
    ctx.set_materialize_grads(False)
    ctx.types = [(name_of(each.dtype), each.shape) for each in tensors]
    ctx.device = tensors[0].device


def _backward(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[Any, ...]:
    graph, (numbers, key, *saved) = _steps[ctx.token].graph, ctx.saved_tensors
    gradients = gradients[: len(graph.outputs)]
    if numbers is None and all(gradients[at] is None for at in graph.last_outputs):
        kept = {value: saved[at] for value, at in graph.kept(ctx.wanted, ctx.values)}
        types, given = graph.types(ctx.types, _SYMBOLIC), list(zip(graph.outputs, gradients, strict=True))
        return None, None, graph.backward(types, ctx.wanted, kept, given, key), None, None
    dtypes, ranks = [dtype for dtype, _ in ctx.types], [len(shape) for _, shape in ctx.types]
    sizes = [size for _, shape in ctx.types for size in shape]
    arguments = ctx.token, numbers, dtypes, ranks, sizes, ctx.wanted, ctx.device
    results = iter(torch.ops.dlop._step_backward(*arguments, key, saved, gradients))
    return None, None, [next(results) if is_wanted else None for is_wanted in ctx.wanted], None, None


def _types(dtypes: list[str], ranks: list[int], sizes: list[int]) -> list[tuple[str, list[int]]]:
    remaining = iter(sizes)
    return [
        (dtype, [next(remaining) for _ in range(rank)]) for dtype, rank in zip(dtypes, ranks, strict=True)
    ]


def _fake_step_backward(token: str, numbers: object, *arguments: Any) -> Tensors:
    types, wanted, device = _types(*arguments[:3]), *arguments[3:5]
    return [_steps[token].empty(*each, device) for each in compress(types, wanted)]


def _step_backward(token: str, numbers: Any, *arguments: Any) -> Tensors:
    types, (wanted, device, key, saved, gradients) = _types(*arguments[:3]), arguments[3:]
    step, tape = _steps[token], make_tape(types, wanted, device)
    results = step.pipeline(numbers).backward(tape, tuple(gradients), key, list(saved))
    filled = [
        step.empty(*kind, device).zero_() if each is None else each
        for each, kind in compress(zip(results, types, strict=True), wanted)
    ]
    return step.apart(filled, [*saved, *gradients])


for _name, _real, _fake in (
    ("_step", _step, _fake_step),
    ("_step_backward", _step_backward, _fake_step_backward),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dlop::{_name}", _fake, lib=_library)
torch.library.register_autograd("dlop::_step", _backward, setup_context=_setup_context, lib=_library)
