"""Runs a model at a few sizes, to learn each tensor's dtype and how its shape follows those of the inputs."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from dlop._core import dtypes
from dlop._substitute.graph import Sizes, Value, Varying
from dlop.library import Library
from dlop.onnx._files.storage import EditableModel
from dlop.onnx._operators import Array, stored_tensor
from dlop.onnx._substitute.behaviour import KNOWN
from dlop.onnx._substitute.examples import find_examples
from dlop.onnx._substitute.running import Run, loadable
from dlop.onnx._substitute.terms import READERS, find_terms

_PREFIX = "dlop.survey/"
_AXES_AS_INPUT = 13


class Survey:
    def __init__(
        self,
        editable: EditableModel,
        plugins: Sequence[Library],
        sizes: Mapping[str, int],
    ) -> None:
        graph = editable.model.graph
        self.terms = find_terms(graph)
        wanted = [value for value in dict.fromkeys(_wanted(graph)) if value not in self.terms]
        stored = {value: tensor for value in wanted if (tensor := stored_tensor(value)) is not None}
        computed = [value for value in wanted if value not in stored and not _is_foreign(value)]
        probed = loadable(_with_probes(editable, {str(value.name) for value in computed}), plugins)
        run = Run("the model", probed, plugins, as_written=True)

        def probe(feeds: dict[str, Array]) -> dict[str, Array]:
            return {name: array for name, array in run.run(feeds).items() if name.startswith(_PREFIX)}

        found = find_examples(graph, sizes, probe)
        self.examples = [example for example, _ in found]
        self._symbols = _Symbols()
        for value in graph.inputs:
            shapes = [
                example.feeds[name].shape
                for example in self.examples
                if (name := str(value.name)) in example.feeds
            ]
            for dim, each in zip(value.shape or (), zip(*shapes, strict=True), strict=False):
                self._symbols.size(each, str(dim))

        self.values: dict[ir.Value, Value] = {}
        for value, tensor in stored.items():
            self._add(value, tensor.dtype.numpy(), [tuple(tensor.shape.numpy())])
        for value in computed:
            empties = [probes[f"{_PREFIX}{value.name}"] for _, probes in found]
            self._add(value, empties[0].dtype, [each.shape[1:] for each in empties])

    @property
    def sizes(self) -> dict[str, int]:
        """Of each symbol, in the first example."""
        return {name: sizes[0] for name, sizes in self._symbols.found.items()}

    def _add(self, value: ir.Value, dtype: np.dtype, shapes: list[tuple[int, ...]]) -> None:
        if dtype.kind in "biuf" and dtype.isbuiltin == 1 and len(set(map(len, shapes))) == 1:
            shape = tuple(self._symbols.size(each) for each in zip(*shapes, strict=True))
            self.values[value] = Value(dtypes.name_of(dtype), shape, source=value)


def _wanted(graph: ir.Graph) -> Iterator[ir.Value]:
    """Those that a known operator takes or gives. An Identity alone does not show that they are tensors."""
    tensors = {*graph.initializers.values(), *graph.inputs}
    for node in graph:
        is_known = not node.domain and (node.op_type in KNOWN or node.op_type in READERS)
        if is_known and (node.op_type != "Identity" or node.inputs[0] in tensors):
            tensors.update(node.outputs)
            yield from (value for value in (*node.inputs, *node.outputs) if value and value.name)


def _is_foreign(value: ir.Value) -> bool:
    """Whether it has a dtype that ONNX Runtime cannot give to NumPy."""
    node = value.producer()
    dtype = ir.DataType(node.attributes.get_int("to", 0)) if node and node.op_type == "Cast" else value.dtype
    return bool(dtype) and dtype is not None and dtype.numpy().isbuiltin != 1


def _with_probes(editable: EditableModel, names: set[str]) -> EditableModel:
    """A copy that also gives each of those tensors with a leading axis of size 0: a dtype and a shape."""
    copy = editable.copy()
    graph = copy.model.graph
    zero = ir.val(f"{_PREFIX}/zero", const_value=ir.tensor(np.zeros(1, np.int64)))
    graph.register_initializer(zero)
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        if value.name in names:
            if graph.opset_imports[""] >= _AXES_AS_INPUT:
                lifted = ir.node("Unsqueeze", [value, zero])
            else:
                lifted = ir.node("Unsqueeze", [value], {"axes": [0]})
            empty = ir.node("Slice", [lifted.outputs[0], zero, zero])
            empty.name = empty.outputs[0].name = f"{_PREFIX}{value.name}"
            lifted.name = lifted.outputs[0].name = f"lifted.{empty.name}"
            if producer := value.producer():
                graph.insert_after(producer, [lifted, empty])
            else:
                graph.extend([lifted, empty])
            graph.outputs.append(empty.outputs[0])
    return copy


class _Symbols:
    """Turns what a size was in each example into a number, a formula in known symbols, or a new symbol."""

    def __init__(self) -> None:
        self.found: dict[str, tuple[int, ...]] = {}
        self._known: dict[tuple[int, ...], Varying] = {}

    def size(self, sizes: tuple[int, ...], name: str = "") -> int | Varying:
        if len(set(sizes)) == 1:
            return sizes[0]
        if sizes not in self._known:
            self._known[sizes] = self._formula(sizes) or self._symbol(sizes, name)
        return self._known[sizes]

    def _symbol(self, sizes: tuple[int, ...], name: str) -> Varying:
        if not name.isidentifier() or name in (*self.found, "None"):
            name = f"?{len(self.found)}"
        self.found[name] = sizes
        return Varying.symbol(name)

    def _formula(self, sizes: tuple[int, ...]) -> Varying | None:
        """`factor * product + offset`, where there are enough examples to tell."""
        for count in (1, 2):
            for names in itertools.combinations_with_replacement(self.found, count):
                products = [
                    math.prod(each) for each in zip(*(self.found[name] for name in names), strict=True)
                ]
                (low, first), *_, (high, last) = sorted(zip(products, sizes, strict=True))
                factor = (last - first) // (high - low) if high > low else 0
                offset = first - factor * low
                fits = all(size == factor * each + offset for size, each in zip(sizes, products, strict=True))
                if fits and factor > 0 and (not offset or len(set(products)) > 2):
                    text = "*".join([str(factor)] * (factor > 1) + list(names)) + (
                        f"{offset:+}" if offset else ""
                    )
                    return Varying(
                        text, tuple(dict.fromkeys(names)), functools.partial(_at, names, factor, offset)
                    )
        return None


def _at(names: Sequence[str], factor: int, offset: int, sizes: Sizes) -> int:
    return factor * math.prod(sizes[name] for name in names) + offset
