"""Lists the regions that end in a node."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from dlop._substitute.graph import Graph, Kind, Node, Region, Value

MOST_NODES = 48
_MOST_STEPS = 10_000  # for one node: a tangle of values has too many regions to list
_NEAR = 40  # nodes between two results that one op gives, though neither is made from the other


class Limits(NamedTuple):
    inputs: int
    outputs: int
    nodes: int = MOST_NODES


def neighbourhoods(graph: Graph) -> list[int]:
    """For each node, a number that is equal for nodes in which the same regions end, as in like layers."""
    numbers: dict[object, int] = {}

    def look(value: Value) -> object:
        return value.dtype, value.shape, value.device, value.needs_grad, value.is_output, len(value.users)

    def own(node: Node) -> object:
        return node.kind, node.key, node.autocast, *map(look, node.inputs + node.outputs)

    def maker(value: Value) -> int:
        is_open = value.producer is not None and value.producer.kind is not Kind.OPAQUE
        return value.producer.position if value.producer and is_open else -1

    found = [numbers.setdefault(own(node), len(numbers)) for node in graph.nodes]
    makers = [[maker(value) for value in node.inputs] for node in graph.nodes]
    for _ in range(MOST_NODES):
        numbers, before = {}, [*found, -1]
        looks = ((before[at], *[before[each] for each in some]) for at, some in enumerate(makers))
        found = [numbers.setdefault(each, len(numbers)) for each in looks]
    return found


def _is_read_outside(value: Value, nodes: tuple[Node, ...]) -> bool:
    return not value.is_constant and (value.is_output or any(user not in nodes for user in value.users))


def _is_usable(node: Node, root: Node) -> bool:
    return node.kind is not Kind.OPAQUE and node.scope == root.scope


def ending_in(root: Node, limits: Limits) -> Iterator[Region]:
    """Goes back from the root. Each node that it meets, latest first, is taken in or left out.

    So all of a node's users have been decided before it is, and each region is met once, the smallest first.
    """
    if root.kind is Kind.OPAQUE or not any(_is_read_outside(value, ()) for value in root.outputs):
        return
    waiting: collections.deque[tuple[tuple[Node, ...], frozenset[Node], tuple[Value, ...], tuple[Value, ...]]]
    waiting = collections.deque([((), frozenset([root]), (), ())])
    for _ in range(_MOST_STEPS):
        if not waiting:
            return
        nodes, border, inputs, outputs = waiting.pop()
        if len(inputs) > limits.inputs or len(outputs) > limits.outputs or len(nodes) > limits.nodes:
            continue
        if not border:
            read = dict.fromkeys(
                value for node in reversed(nodes) for value in node.inputs if value in inputs
            )
            if inputs and outputs and any(node.kind is Kind.COMPUTE for node in nodes):
                yield Region([*reversed(nodes)], [*read], [*outputs])
            continue
        node = max(border, key=lambda each: each.position)
        rest = border - {node}
        used = tuple(value for value in node.outputs if any(user in nodes for user in value.users))
        if node is not root and not any(value.is_constant and not value.shape for value in used):
            waiting.append((nodes, rest, inputs + used, outputs))
        makers = {each.producer for each in node.inputs if each.producer and _is_usable(each.producer, root)}
        fixed = dict.fromkeys(
            each for each in node.inputs if each.producer not in makers and each not in inputs
        )
        leaving = tuple(value for value in node.outputs if _is_read_outside(value, nodes))
        waiting.appendleft(((*nodes, node), rest | makers, (*inputs, *fixed), outputs + leaving))


def siblings(graph: Graph, node: Node) -> list[Node]:
    """The like nodes shortly before it."""
    near = graph.nodes[max(0, node.position - _NEAR) : node.position] if node.kind is Kind.COMPUTE else []
    return [each for each in near if (each.operation, each.scope) == (node.operation, node.scope)]


def side_by_side(first: Node, second: Node, limits: Limits) -> Iterator[Region]:
    """Regions of two parts that share only inputs, as a rotation of both queries and keys has."""
    alone = Limits(limits.inputs, 1)
    for earlier, later in itertools.product(ending_in(first, alone), ending_in(second, alone)):
        inputs = [*dict.fromkeys(earlier.inputs + later.inputs)]
        if len(inputs) <= min(limits.inputs, len(earlier.inputs) + len(later.inputs) - 1):
            nodes = sorted({*earlier.nodes, *later.nodes}, key=lambda each: each.position)
            if first not in later.nodes and not any(value.producer in nodes for value in inputs):
                yield Region(nodes, inputs, later.outputs + earlier.outputs)
