"""Puts the calls that the search has chosen into the graph."""

import itertools
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from dlop._substitute.adapter import Call
from dlop._substitute.graph import Region, Value
from dlop.onnx._bodies import FIRST_IR_WITH_FUNCTIONS, Bodies
from dlop.onnx._substitute.dataflow import Dataflow
from dlop.onnx._substitute.terms import READERS
from dlop.onnx._substitute.writing import WrittenCall, body_of_call


def rewrite(model: ir.Model, flow: Dataflow, sites: Sequence[tuple[Region, Call]]) -> None:
    """The graph must then be sorted, and rid of unused nodes."""
    graph, opset, bodies = model.graph, model.opset_imports[""], Bodies(model)
    taken = {node.name for node in graph.all_nodes()}
    numbers = itertools.count()
    calls = []
    # All new nodes are made before an old one is rewired, since the search knows only the old.
    for region, call in sites:
        inputs, held = [value.source for value in region.inputs], [value.dtype for value in region.inputs]
        written = WrittenCall(region, call, inputs, held, flow.sizes, opset)
        names = (f"dlop/{call.op.__name__}_{number}" for number in numbers)
        written.name(next(name for name in names if name not in taken))
        graph.insert_after(region.place.source.node, written.nodes)
        model.opset_imports[written.node.domain] = 1
        if body := body_of_call(region, call, written, flow.terms):
            body.opset_import.append(onnx.helper.make_opsetid("", opset))
            bodies.record(written.node, body)
        calls.append(written)

    for region, _ in sites:
        _measure_inputs(region)
    for (region, _), written in zip(sites, calls, strict=True):
        for value, new in zip(region.outputs, written.outputs, strict=True):
            old = value.source
            new.name, old.name = old.name, new.name
            new.type, new.shape = old.type or new.type, new.shape if old.shape is None else old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)

    if model.functions and model.ir_version < FIRST_IR_WITH_FUNCTIONS:
        model.ir_version = FIRST_IR_WITH_FUNCTIONS


def _position(value: Value) -> int:
    return value.producer.position if value.producer else -1


def _measure_inputs(region: Region) -> None:
    """A reader of an intermediate value's shape gets an input's, so that the value need not be made."""
    if any(bound > 1 for node in region.nodes for bound in node.bounds):
        return  # Shapes that were alike in the examples may differ past a bound.
    for value in (value for node in region.nodes for value in node.outputs if value not in region.outputs):
        earlier = (each for each in region.inputs if _position(each) < _position(value))
        like = next((each for each in earlier if each.shape == value.shape), None)
        for node in value.source.consumers():
            if like and node.op_type in READERS and not node.domain:
                node.replace_input_with(0, like.source)
