"""Searches a traced graph, and puts calls in the place of the regions that were found."""

import concurrent.futures
import operator
import warnings
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from dlop._core.op import Op
from dlop._substitute.adapter import Call
from dlop._substitute.graph import Graph, Region
from dlop._substitute.ops import shown_outputs
from dlop._substitute.search import Search
from dlop.torch._runtime import without_autocast
from dlop.torch._shapes import example_of
from dlop.torch._substitute import calling, operations
from dlop.torch._substitute.reading import Modes, Reader
from dlop.torch._substitute.running import Runner, made_dtypes
from dlop.torch._substitute.symbols import SYMBOLIC


def _is_checkpoint(node: fx.Node) -> bool:
    return node.op == "call_function" and operations.name_of(node) == "tag_activation_checkpoint"


def _found(search: Search, graph: Graph) -> list[tuple[Region, Call]]:
    """On a thread of its own, where none of the caller's modes, hooks and transforms sees the trials."""

    def run() -> list[tuple[Region, Call]]:
        with torch.autograd.set_multithreading_enabled(False):  # the caller may be a device's autograd thread
            return search.run(graph, Runner())

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _order(tensor: torch.Tensor) -> list[int]:
    """Its dimensions, outermost first. Those of size 1 keep their places."""
    long = [axis for axis, size in enumerate(tensor.shape) if example_of(size) != 1]
    moved = iter(sorted(long, key=lambda axis: -(example_of(tensor.stride(axis)) or 0)))
    return [next(moved) if axis in long else axis for axis in range(tensor.dim())]


class _Writer:
    def __init__(self, graph: fx.Graph, reader: Reader) -> None:
        self._graph, self._reader = graph, reader
        self._tracer = fx.proxy.GraphAppendingTracer(graph)
        self._plans: dict[Any, tuple[calling.Order, list[list[int]]]] = {}
        self.replaced: set[fx.Node] = set()

    def _plan(self, call: Call, examples: Sequence[Any], wanted: Sequence[Any], types: Any, made: Any) -> Any:
        """The order of `...` that spares most copies, and how each result then lies in memory.

        The call on fake tensors also guards the sizes that the op needs.
        """

        def lies(order: calling.Order) -> list[list[int]]:
            with examples[0].fake_mode, torch.no_grad(), without_autocast():
                return [_order(each) for each in calling.make_call(call, examples, types, made, order)]

        key = call, *(str((each.shape, each.stride())) for each in (*examples, *wanted))
        if key not in self._plans:
            orders = [_order(each) for each in wanted]
            self._plans[key] = (), lies(())
            batch = orders[0][: len(orders[0]) - shown_outputs(call.op)[call.outputs[0].at]["rank"]]
            if (
                self._plans[key][1] != orders
                and calling.can_reorder(call)
                and max(batch, default=0) < len(batch)
            ):
                self._plans[key] = batch, lies(batch)
        return self._plans[key]

    def _invoke(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.create_proxy("call_function", function, args, kwargs)

    def replace(self, region: Region, call: Call) -> None:
        for node in region.nodes:
            self._reader.symbols.fix(node.source.fixed)
        self._reader.symbols.keep_even(call.even)
        sources = [value.source[0] for value in region.inputs]
        examples = [each.meta["example_value"] for each in sources]
        wanted = [value.source[0].meta["example_value"] for value in region.outputs]
        shapes = [value.shape_at(dict(self._reader.graph.sizes.items())) for value in region.inputs]
        types = [(value.dtype, len(value.shape)) for value in region.inputs]
        made = made_dtypes(call, shapes)
        order, lies = self._plan(call, examples, wanted, types, made)

        place = region.place.source.node
        leaks = self._reader.modes[place].has_grad and any(value.needs_grad for value in region.inputs)
        with self._graph.inserting_before(place):
            inputs = [fx.Proxy(each, self._tracer) for each in sources]
            results = calling.make_call(call, inputs, types, made, order, self._invoke)
            for value, result, example, lying in zip(region.outputs, results, wanted, lies, strict=True):
                if leaks and not value.needs_grad:
                    result = result.detach()
                if lying != (own := _order(example)):
                    result = result.permute(own).contiguous().permute(calling.inverse(own))
                result.node.meta = dict(value.source[0].meta)
                for old in value.source:
                    old.replace_all_uses_with(result.node, lambda user: user > place)
                self.replaced.update(value.source)
                value.source = [result.node]
        self.replaced.update(node.source.node for node in region.nodes)
        self.replaced.update(each for node in region.nodes for value in node.outputs for each in value.source)

    def drop_unread(self) -> None:
        """The regions' nodes, and the arithmetic on sizes that served them."""
        for node in reversed(self._graph.nodes):
            is_size = isinstance(node.meta.get("example_value"), (int, torch.Size, *SYMBOLIC))
            is_query = (
                operations.name_of(node) in ("size", "sym_size")
                or getattr(operator, operations.name_of(node), None) is node.target
            )
            if not node.users and (node in self.replaced or (is_size and is_query)):
                self._graph.erase_node(node)


def _searched(
    module: fx.GraphModule, search: Search, modes: Modes, allowed: Container[fx.Node] | None
) -> list[tuple[fx.GraphModule, Reader, list[tuple[Region, Call]]]]:
    reader = Reader(module.graph, modes, allowed)
    found = [(module, reader, _found(search, reader.graph))]
    for node in filter(_is_checkpoint, module.graph.nodes):
        for inner in operations.subgraphs_of(node):
            found += _searched(
                inner, search, reader.modes[node], None if allowed is None or node in allowed else allowed
            )
    return found


class Rewriter:
    """Dynamo keeps a backend for ever, so this holds nothing of the model."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.search, self.num_graphs = Search(ops), 0

    def __call__(self, module: fx.GraphModule, allowed: Container[fx.Node] | None = None) -> None:
        """Only among the `allowed` nodes, if those are given."""
        self.num_graphs += 1
        self.search.report._start_trace()
        try:
            searched = _searched(module, self.search, Modes.now(), allowed)
        except Exception as error:  # the model can run all the same
            warnings.warn(
                f"substitute: a graph stays as it is, since its search failed: {error!r}", stacklevel=1
            )
            return
        for each, reader, found in searched:
            writer = _Writer(each.graph, reader)
            for region, call in found:
                writer.replace(region, call)
            writer.drop_unread()
            each.recompile()


def run_checkpoints_eagerly(module: fx.GraphModule) -> None:
    """Dynamo's node for a checkpoint is a note to a compiler. Run as it is, it would not replay dropout."""
    for node in filter(_is_checkpoint, module.graph.nodes):
        (inner,) = operations.subgraphs_of(node)
        run_checkpoints_eagerly(inner)
        context = inner.meta.get("_checkpoint_context_fn")
        settings = {"use_reentrant": False} | ({"context_fn": context} if context else {})

        def checkpointed(*args: Any, settings: dict[str, Any] = settings, **kwargs: Any) -> Any:
            return checkpoint(*args, **settings | kwargs)

        node.target = checkpointed
    module.recompile()
