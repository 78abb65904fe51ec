"""Branches, sequences and quotients, which exporters leave behind for fixed choices, as plain nodes."""

from collections.abc import Sequence
from itertools import accumulate

import onnx_ir as ir

from dlop.onnx._files.external import is_unloaded
from dlop.onnx._kv_cache.refusal import refusal
from dlop.onnx._kv_cache.shapes.sizes import Dim, is_fixed
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operand
from dlop.onnx._operators import stored_tensor
from dlop.onnx._refusal import describe


def lower(node: ir.Node, trials: Trials) -> bool:
    """Whether the node was replaced. The new nodes follow it, so a walk of the graph meets them next."""
    if node.domain == "" and node.op_type == "If":
        _take_branch(node, trials)
    elif node.domain == "" and node.op_type == "SplitToSequence":
        _slice_pieces(node, trials)
    elif node.domain == "" and node.op_type == "Div":
        return _cancel(node, trials)
    elif any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
        raise refusal(f"{describe(node)} runs a subgraph, in which tokens cannot be followed")
    else:
        return False
    return True


def _replace(node: ir.Node, nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> None:
    graph = node.graph
    assert graph is not None
    copies = [ir.node("Identity", [result]) for result in results]
    ir.convenience.replace_nodes_and_values(
        graph, node, [node], [*nodes, *copies], node.outputs, [copy.outputs[0] for copy in copies]
    )


def _cancel(node: ir.Node, trials: Trials) -> bool:
    """The dynamo exporter gives each input its own batch size, and so leaves `batch * length // batch`."""
    product, divisor = operand(node, 0).producer(), _size(operand(node, 1), trials)
    if divisor and product and (product.domain, product.op_type) == ("", "Mul"):
        for place in (0, 1):
            if _size(operand(product, place), trials) == divisor:
                _replace(node, [], [operand(product, 1 - place)])
                return True
    return False


def _size(value: ir.Value, trials: Trials) -> Dim | None:
    """For a scalar that is read from a tensor's shape."""
    node = value.producer()
    shape = operand(node, 0).producer() if node and node.op_type == "Squeeze" else None
    if not shape or shape.op_type != "Shape" or trials[value].dims or trials[value].guessed:
        return None
    return next(filter(trials.fit, trials.entries(value) or []), None)


def _take_branch(node: ir.Node, trials: Trials) -> None:
    condition = operand(node, 0)
    taken = trials.value(condition, 0)
    if trials[condition].kind != Kind.CONSTANT or taken is None:
        raise refusal(f"{describe(node)} chooses a branch by the input, so one cache may not suit both")
    branch = node.attributes["then_branch" if taken.all() else "else_branch"].as_graph()
    nodes, results, initializers = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    for value in (*initializers, *(output for each in nodes for output in each.outputs)):
        value.name = f"{node.outputs[0].name}/{value.name}"
    for value in initializers:
        assert node.graph is not None and value.const_value is not None
        if not isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = ir.Tensor(value.const_value.numpy(), value.const_value.dtype)
        node.graph.register_initializer(value)
    for untaken in ir.traversal.RecursiveGraphIterator(
        node.attributes["else_branch" if taken.all() else "then_branch"].as_graph()
    ):
        untaken.resize_inputs(0)
    _replace(node, nodes, results)


def _slice_pieces(node: ir.Node, trials: Trials) -> None:
    source, axis = operand(node, 0), node.attributes.get_int("axis", 0)
    dim, sizes = trials[source].dims[axis], trials.parameter(node, "split", 1)
    readers = list(node.outputs[0].consumers())
    if not is_fixed(dim) or sizes is None or any(each.op_type != "SequenceAt" for each in readers):
        raise refusal(f"{describe(node)} makes a sequence of tensors, in which tokens cannot be followed")
    ends = list(accumulate(sizes)) if trials[operand(node, 1)].dims else range(sizes[0], dim[0], sizes[0])
    bounds = sorted({0, *ends, dim[0]})
    for each in readers:
        place = stored_tensor(operand(each, 1))
        if place is None or is_unloaded(place):
            raise refusal(f"{describe(each)} picks from a sequence of tensors by an unknown index")
        index = int(place.numpy().item()) % (len(bounds) - 1)
        limits = [ir.node("Constant", [], {"value_ints": [n]}) for n in (*bounds[index : index + 2], axis)]
        piece = ir.node("Slice", [source, *(limit.outputs[0] for limit in limits)])
        _replace(each, [*limits, piece], piece.outputs)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
