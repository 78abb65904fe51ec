"""A graph that Dynamo traced, as the search's own kind of graph."""

import collections
import operator
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from dlop._core import dtypes
from dlop._substitute.graph import Graph, Kind, Node, Value
from dlop.torch._substitute import operations
from dlop.torch._substitute.describing import Describer
from dlop.torch._substitute.symbols import Symbols, Unknown

_DTYPES = {dtypes.to_torch(name): name for name in dtypes.LONG_NAMES if not name.startswith(("c", "f8"))}
_TORCH = Path(torch.__file__).parent
# They read no element of a tensor.
_QUERIES = {"size", "sym_size", "shape", "numel", "sym_numel", "dim"}


class Modes(NamedTuple):
    """Those that are on at some point of a graph."""

    autocast: dict[str, torch.dtype | None]  # by type of device
    has_grad: bool

    @classmethod
    def now(cls) -> "Modes":
        lower = {each: torch.get_autocast_dtype(each) for each in ("cpu", "cuda")}
        return cls(
            {each: lower[each] if torch.is_autocast_enabled(each) else None for each in lower},
            torch.is_grad_enabled(),
        )


def modes_of(graph: fx.Graph, modes: Modes) -> Iterator[tuple[fx.Node, Modes]]:
    outer: dict[Any, Modes] = {}
    for node in graph.nodes:
        yield node, modes
        match operations.name_of(node) if node.op == "call_function" else "", node.args:
            case "_enter_autocast", (device, *rest):
                outer[node] = modes
                dtype, is_on = (*rest, None, None)[:2]
                if device in modes.autocast:
                    lower = dtype or modes.autocast[device] or torch.get_autocast_dtype(device)
                    modes = modes._replace(
                        autocast={**modes.autocast, device: None if is_on is False else lower}
                    )
            case "_enter_inference_mode", (is_on,):
                outer[node] = modes
                modes = modes._replace(has_grad=not is_on)
            case "_exit_autocast", (entry,) if entry in outer:
                modes = modes._replace(autocast=outer[entry].autocast)
            case "_exit_inference_mode", (entry,) if entry in outer:
                modes = modes._replace(has_grad=outer[entry].has_grad)
            case "_set_grad_enabled", (is_on,):
                modes = modes._replace(has_grad=bool(is_on))


def _where(node: fx.Node) -> str:
    """The module that ran the node, and the line of its code."""
    root = r"^.*cell_contents|^L\['args'\]\[\d+\]|^\w\['\w+'\]"
    paths = (re.sub(root, "", path) for path, _ in node.meta.get("nn_module_stack", {}).values())
    names = (".".join(re.findall(r"\b(?!_)\w+", path)) for path in paths)
    module = max(names, key=len, default="")
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [each for each in lines if Path(each[0]).parent != Path(__file__).parent]
    lines = [each for each in lines if not Path(each[0]).is_relative_to(_TORCH)] or lines
    line = f"{Path(lines[-1][0]).name}:{lines[-1][1]}" if lines else node.name
    return f"{module} ({line})" if module else line


class Reader:
    """A value's `source` lists the FX nodes that give it. A node's is a `describing.Spelling`."""

    def __init__(self, graph: fx.Graph, modes: Modes, allowed: Container[fx.Node] | None) -> None:
        self.symbols = Symbols(graph)
        self.modes = dict(modes_of(graph, modes))
        self._values: dict[fx.Node, Value] = {}
        self._writers: dict[Any, list[Node]] = collections.defaultdict(list)
        self._describer = Describer(self._values, self.symbols)
        redescribing = (node for node in graph.nodes if operations.name_of(node) in operations.REDESCRIBING)
        self._unsure = {operations.memory_of(each) for node in redescribing for each in node.all_input_nodes}
        nodes = []
        for node in graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self._add_value(node.meta.get("example_value"), [node], True)
            elif node not in self._values and operations.name_of(node) not in _QUERIES:
                nodes.append(self._node(node, allowed is None or node in allowed))
        self.graph = Graph(nodes, self.symbols.sizes)

    def _add_value(self, tensor: Any, sources: list[fx.Node], has_grad: bool) -> Value | None:
        """None for what no op could take."""
        memory = operations.memory_of(sources[0]) if sources else object()
        if type(tensor).__name__ != "FakeTensor" or tensor.dtype not in _DTYPES or memory is None:
            return None
        try:
            sizes = [self.symbols.read(size) for size in tensor.shape]
        except Unknown:
            return None
        shape = tuple(size for size, _, _ in sizes)
        if memory in self._unsure or 0 in shape:
            return None
        needs_grad = tensor.requires_grad and has_grad
        value = Value(_DTYPES[tensor.dtype], shape, str(tensor.device), needs_grad, source=sources)
        value.writers = self._writers[memory]
        self._values.update(dict.fromkeys(sources, value))
        return value

    def _outputs(self, node: fx.Node) -> list[Value | None]:
        example, has_grad = node.meta.get("example_value"), self.modes[node].has_grad
        if not isinstance(example, list | tuple):
            return [self._add_value(example, [node], has_grad)]
        if not all(user.target is operator.getitem and isinstance(user.args[1], int) for user in node.users):
            return [None]
        return [
            self._add_value(
                each, [user for user in node.users if user.args[1] in (at, at - len(example))], has_grad
            )
            for at, each in enumerate(example)
        ]

    def _node(self, node: fx.Node, is_allowed: bool) -> Node:
        outputs = self._outputs(node)
        made, written = [each for each in outputs if each], operations.written_by(node)
        modes = self.modes[node]
        if is_allowed and made and all(outputs) and not written and operations.is_known(node):
            try:
                found = self._describer.describe(node, made)
            except Unknown:
                pass
            else:
                lower = modes.autocast.get(made[0].device.partition(":")[0])
                found.autocast = _DTYPES[lower] if lower else None
                found.scope, found.where = modes.has_grad, _where(node)
                return found
        inputs = [self._values[each] for each in node.all_input_nodes if each in self._values]
        opaque = Node(operations.name_of(node), Kind.OPAQUE, inputs, made)
        opaque.fault = operations.fault_of(node) if is_allowed else ""
        for each in written:
            self._writers[operations.memory_of(each)].append(opaque)
        return opaque
