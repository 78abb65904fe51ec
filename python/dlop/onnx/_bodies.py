"""The nodes that a plugin's node has replaced, kept in the model so that a later rewrite can see into it.

They are a local function that nothing calls. The node names it in an attribute.
"""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

DOMAIN = ATTRIBUTE = "dlop.replaced"
FIRST_IR_WITH_FUNCTIONS = 8


class Bodies:
    """Adds bodies to a model. Nodes that replace the same thing share one."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._names: dict[bytes, str] = {}

    def record(self, node: ir.Node, body: onnx.FunctionProto) -> None:
        """The body takes the node's inputs and gives its outputs."""
        key, functions = body.SerializeToString(), self._model.functions
        if key not in self._names:
            names = (f"{node.op_type}_{number}" for number in range(len(functions) + 1))
            self._names[key] = next(name for name in names if (DOMAIN, name, "") not in functions)
            function = ir.serde.deserialize_function(body)
            function.domain, function.name = DOMAIN, self._names[key]
            functions[function.identifier()] = function
        node.attributes[ATTRIBUTE] = ir.AttrString(ATTRIBUTE, self._names[key])


def body_of(node: ir.Node, model: ir.Model) -> ir.Function | None:
    """None if the node has none, or if another tool has removed it or changed the opset."""
    if ATTRIBUTE not in node.attributes:
        return None
    body = model.functions.get((DOMAIN, str(node.attributes[ATTRIBUTE].value), ""))
    if body is None or any(
        model.opset_imports.get(d) != version for d, version in body.opset_imports.items()
    ):
        return None
    return body if (len(body.inputs), len(body.outputs)) == (len(node.inputs), len(node.outputs)) else None


def drop_unused_bodies(model: ir.Model) -> None:
    used = {body_of(node, model) for node in model.graph.all_nodes()}
    for key in [key for key, body in model.functions.items() if body.domain == DOMAIN and body not in used]:
        del model.functions[key]


def declare_ranks(values: Sequence[ir.Value], types: Sequence[tuple[ir.DataType, int]]) -> None:
    """ONNX Runtime shows a custom op an unknown rank as a scalar's, and so would infer nothing past it."""
    for value, (dtype, rank) in zip(values, types, strict=True):
        value.dtype = dtype
        if value.shape is None:
            value.shape = ir.Shape([None] * rank)
