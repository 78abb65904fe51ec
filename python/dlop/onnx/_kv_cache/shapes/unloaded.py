"""Output shapes of nodes whose parameters, such as a Reshape's target, are unloaded external data."""

import onnx_ir as ir

from dlop.onnx._kv_cache.shapes.sizes import Dim, product
from dlop.onnx._kv_cache.shapes.trials import Trials, operand


def stated_dims(node: ir.Node, output: ir.Value, trials: Trials) -> tuple[Dim, ...] | None:
    """What value_info declares, with the two gaps that PyTorch's dynamo exporter leaves in it filled."""
    stated = trials.declarations.dims(output)
    if output.shape is not None and None not in stated:
        return tuple(filter(None, stated))
    if node.op_type == "Unsqueeze" and stated.count(None) == len(dims := trials[operand(node, 0)].dims) > 0:
        kept = iter(dims)
        return tuple(dim or next(kept) for dim in stated)
    return _transposed_dims(node, trials) if node.op_type == "Reshape" else None


def _transposed_dims(reshape: ir.Node, trials: Trials) -> tuple[Dim, ...] | None:
    """sdpa swaps its keys' last two axes by a Reshape to three axes, a Transpose and a Reshape back."""
    above = operand(reshape, 0).producer()
    for transpose in filter(None, (above, *reshape.outputs[0].consumers())):
        if transpose.op_type != "Transpose" or list(transpose.attributes.get_ints("perm") or ()) != [0, 2, 1]:
            continue
        first, last = operand(transpose, 0).producer(), next(iter(transpose.outputs[0].consumers()), None)
        if first and last and len(pieces := _target(first)) == 3 and _target(last)[:0:-1] == pieces[1:]:
            *leading, rows, columns = trials[operand(first, 0)].dims
            return (product(*leading), rows, columns) if reshape is first else (*leading, columns, rows)
    return None


def _target(node: ir.Node) -> list[ir.Value | None]:
    """The pieces from which a Reshape's target is joined."""
    concat = operand(node, 1).producer() if node.op_type == "Reshape" else None
    return list(concat.inputs) if concat and concat.op_type == "Concat" else []
