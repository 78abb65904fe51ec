"""Runs regions and calls for the search."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from dlop._core import dtypes
from dlop._substitute import fitting
from dlop._substitute.adapter import Array, Call
from dlop._substitute.graph import Node, Region, Sizes, Value, Varying
from dlop.torch._substitute import calling
from dlop.torch._substitute.describing import Input, ResultShape


def _dtype(value: Value, floats: str | None) -> Any:
    return dtypes.to_torch(value.dtype_with(floats))


def _array(tensor: torch.Tensor) -> Array:
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)


def _run_node(node: Node, inputs: list[torch.Tensor], sizes: Sizes, floats: str | None) -> list[torch.Tensor]:
    """As any device's kernel does, it computes in f32 at least, and rounds its result."""
    result_type = _dtype(node.outputs[0], floats)
    is_wide = floats == "f64" or any(
        _dtype(each, floats) == torch.double for each in node.inputs + node.outputs
    )
    working = torch.double if is_wide else torch.float32
    rounding = result_type if node.autocast == node.outputs[0].dtype else working
    inputs = [x.to(rounding).to(working) if x.is_floating_point() else x for x in inputs]

    def fill(argument: Any) -> Any:
        match argument:
            case Input(at):
                return inputs[at]
            case Varying():
                return argument.at(sizes)
            case ResultShape(rank):
                return node.outputs[0].shape_at(sizes)[-(rank or 0) :]
            case torch.dtype() if argument.is_floating_point:
                return working
            case torch.device():
                return torch.device("cpu")
        return argument

    function = node.source.function
    args, kwargs = fx.node.map_aggregate((node.source.args, node.source.kwargs), fill)
    kwargs = {name: each for name, each in kwargs.items() if name not in ("device", "pin_memory")}
    if not inputs and node.outputs[0].is_float:
        kwargs["dtype"] = working
    if (
        not any(x.is_floating_point() for x in inputs)
        and node.outputs[0].is_float
        and node.operation in ("mul", "truediv")
    ):
        args = [x.to(working) if isinstance(x, torch.Tensor) else x for x in args]
    made = (
        getattr(args[0], function)(*args[1:], **kwargs)
        if isinstance(function, str)
        else function(*args, **kwargs)
    )
    made = made if isinstance(made, list | tuple) else [made]
    return [x.to(_dtype(value, floats)) for x, value in zip(made, node.outputs, strict=True)]


def _differentiated(
    region: Region,
    function: Callable[[list[torch.Tensor]], list[torch.Tensor]],
    arrays: Sequence[Array],
    floats: str | None,
    cotangents: Sequence[Array] | None,
    device: str,
) -> list[Array]:
    inputs = [
        torch.tensor(
            array,
            dtype=_dtype(value, floats),
            device=device,
            requires_grad=value.needs_grad and bool(cotangents),
        )
        for value, array in zip(region.inputs, arrays, strict=True)
    ]
    results = function(inputs)
    if not cotangents:
        return [*map(_array, results)]
    ends = [y for y, value in zip(results, region.outputs, strict=True) if value.needs_grad]
    seeds = [
        torch.tensor(each, dtype=y.dtype, device=device) for y, each in zip(ends, cotangents, strict=True)
    ]
    starts = [x for x in inputs if x.requires_grad]
    return [*map(_array, (*results, *torch.autograd.grad(ends, starts, seeds, materialize_grads=True)))]


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """The region's products would round as the op's do, but the CPU that runs them for a trial does not."""
    switches: list[Any] = []
    with contextlib.suppress(RuntimeError):  # PyTorch will not answer one who has used its newer settings
        switches += [torch.backends.cuda.matmul] * (torch.get_float32_matmul_precision() == "high")
        switches += [torch.backends.cudnn] * bool(torch.backends.cudnn.allow_tf32)
    for each in switches:
        each.allow_tf32 = False
    try:
        yield
    finally:
        for each in switches:
            each.allow_tf32 = True


def made_dtypes(call: Call, shapes: Sequence[tuple[int, ...]]) -> list[str]:
    """Of the op's outputs that stand for the region's."""
    types = fitting.output_types(call.op, call.inputs, call.attributes, shapes)
    if types is None:
        raise ValueError("it refuses such shapes")
    return [types[each.at][0] for each in call.outputs]


class Runner:
    """Serves dlop._substitute.adapter.Adapter."""

    guards_sizes = True

    def run(
        self,
        region: Region,
        inputs: Sequence[Array],
        wanted: Sequence[Value],
        sizes: Sizes,
        floats: str | None,
        cotangents: Sequence[Array] | None = None,
    ) -> list[Array]:
        def function(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            found = dict(zip(region.inputs, tensors, strict=True))
            for node in region.nodes:
                made = _run_node(node, [found[each] for each in node.inputs], sizes, floats)
                found.update(zip(node.outputs, made, strict=True))
            return [found[each] for each in wanted]

        return _differentiated(region, function, inputs, floats, cotangents, "cpu")

    def call(
        self,
        region: Region,
        call: Call,
        inputs: Sequence[Array],
        floats: str | None,
        cotangents: Sequence[Array] | None = None,
    ) -> list[Array]:
        types = [(each.dtype_with(floats), len(each.shape)) for each in region.inputs]
        made = made_dtypes(call, [np.shape(each) for each in inputs])

        def function(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            return calling.make_call(call, tensors, types, made)

        device = region.outputs[0].device
        with _without_tf32() if device.startswith("cuda") else contextlib.nullcontext():
            return _differentiated(region, function, inputs, floats, cotangents, device)
