"""RotaryEmbedding takes half of each table, where an op may take all. So the search sees its formula."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from dlop.onnx._substitute.survey import Survey


def _is_plain(node: ir.Node) -> bool:
    special = (node.attributes.get_int(name) for name in ("interleaved", "rotary_embedding_dim"))
    return (node.domain, node.op_type) == ("", "RotaryEmbedding") and not any(special)


class SpelledRotations:
    """Spells out each that turns the two halves of whole heads."""

    def __init__(self, graph: ir.Graph, survey: Callable[[], Survey]) -> None:
        self._graph = graph
        self._tables: dict[tuple[ir.Value | None, ...], ir.Value] = {}
        self._spelled: list[tuple[ir.Node, list[ir.Value | None], list[ir.Node]]] = []
        turned = {node: x for node in graph if _is_plain(node) and (x := node.inputs[0])}
        surveyed = survey().values if any(x.shape is None for x in turned.values()) else {}
        for node in [node for node, x in turned.items() if len(surveyed.get(x, x).shape or ()) == 4]:
            self._spell(node)

    def _spell(self, node: ir.Node) -> None:
        inputs, tape, label = list(node.inputs), ir.tape.Tape(), node.name or node.outputs[0].name
        x, cos, sin, *positions = inputs
        tables = [self._whole(table, next(iter(positions), None), tape) for table in (cos, sin)]
        shared = len(tape.nodes)
        first, second = tape.op_multi_out("Split", [x], {"axis": -1, "num_outputs": 2}, num_outputs=2)
        turned = tape.op("Concat", [tape.op("Neg", [second]), first], {"axis": -1})
        result = tape.op("Add", [tape.op("Mul", [x, tables[0]]), tape.op("Mul", [turned, tables[1]])])
        for number, each in enumerate(tape.nodes):
            each.name = f"{label}/{each.op_type}_{number}"
            for value in each.outputs:
                value.name = f"{each.name}_output_{value.index()}"
        ir.convenience.replace_nodes_and_values(self._graph, node, [node], tape.nodes, node.outputs, [result])
        self._spelled.append((node, inputs, list(tape.nodes[shared:])))

    def _whole(self, table: ir.Value | None, positions: ir.Value | None, tape: ir.tape.Tape) -> ir.Value:
        if (table, positions) not in self._tables:
            half = tape.op("Gather", [table, positions]) if positions else table
            axes = tape.op("Constant", [], {"value": ir.tensor(np.array([1], np.int64))})
            self._tables[table, positions] = tape.op(
                "Unsqueeze", [tape.op("Concat", [half, half], {"axis": -1}), axes]
            )
        return self._tables[table, positions]

    def restore(self, replaced: set[ir.Node]) -> None:
        """Those that no op takes part of. The graph must then be rid of unused nodes."""
        for node, inputs, formula in reversed(self._spelled):
            if replaced.isdisjoint(formula):
                result = formula[-1].outputs[0]
                for place, value in enumerate(inputs):
                    node.replace_input_with(place, value)
                result.name = f"{result.name}/spelled"
                self._graph.insert_after(formula[-1], node)
                result.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
