"""Every tensor's kind and its shape in each trial, and on demand the values that need no tokens."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from dlop.onnx._files.external import is_unloaded
from dlop.onnx._kv_cache.refusal import refusal
from dlop.onnx._kv_cache.shapes.declarations import Declarations
from dlop.onnx._kv_cache.shapes.interface import Interface, declared
from dlop.onnx._kv_cache.shapes.sizes import (
    BATCHES,
    ENCODER_LENGTHS,
    LENGTHS,
    TRIALS,
    Dim,
    Size,
    fit,
    fixed,
    is_tokens,
)
from dlop.onnx._operators import Array, OperatorError, Operators, is_plugin, stored_tensor
from dlop.onnx._refusal import UnsupportedModelError, describe, refusing_invalid

_MOST_ELEMENTS_COMPUTED = 1 << 26
_MOST_ELEMENTS_KEPT = 1 << 14


class Kind(enum.IntEnum):
    """What a tensor's values depend on. A node's outputs have the highest kind among its inputs."""

    CONSTANT = enum.auto()
    AUXILIARY = enum.auto()
    """On sizes, the mask, the positions, or an input that is the same at every step."""
    ACTIVATION = enum.auto()
    """On the tokens."""


@dataclass
class Facts:
    kind: Kind
    dtype: ir.DataType
    dims: tuple[Dim, ...]
    guessed: bool = False
    """The dims rest on a guess at a plugin op's output, or on the mask's values."""
    reads: frozenset[ir.Value] = frozenset()
    """The graph's inputs on whose values, and not just sizes, the tensor depends."""

    def shape(self, trial: int) -> tuple[int, ...]:
        return tuple(dim[trial] for dim in self.dims)


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def operands(node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
    """The inputs whose values matter, with their places."""
    for index, value in enumerate(node.inputs):
        if value is not None and (node.op_type, index) != ("CastLike", 1):
            yield index, value


def unforeseen(node: ir.Node, error: OperatorError) -> UnsupportedModelError:
    return refusal(f"{describe(node)} could not be evaluated: {error}")


class Trials:
    def __init__(self, model: ir.Model, interface: Interface) -> None:
        self.interface = interface
        self.opset = model.opset_imports[""]
        self.operators = Operators(model.opset_imports)
        self.batches = fixed(interface.batch) if isinstance(interface.batch, int) else BATCHES
        self.encoder_lengths = ENCODER_LENGTHS if interface.encoder_axes else fixed(1)
        self.facts: dict[ir.Value, Facts] = {}
        self._values: dict[tuple[ir.Value, int], Array | None] = {}
        for value in model.graph.inputs:
            if not value.is_initializer():
                self._add_input(value)
        self.declarations = Declarations({value: facts.dims for value, facts in self.facts.items()})

    def __getitem__(self, value: ir.Value) -> Facts:
        if value not in self.facts:
            stored = value.const_value or value
            assert stored.dtype is not None and stored.shape is not None
            self.facts[value] = Facts(Kind.CONSTANT, stored.dtype, tuple(map(fixed, stored.shape.numpy())))
        return self.facts[value]

    def fit(self, dim: Dim) -> Size | None:
        return fit(dim, self.batches, self.encoder_lengths)

    def grows(self, dim: Dim) -> bool:
        size = self.fit(dim)
        return size is None or size.by_length

    def slope(self, dim: Dim) -> float:
        """How much the size grows with each token, in the first trial. NaN if it follows no linear rule."""
        size = self.fit(dim)
        return math.nan if size is None else size.by_length * (dim[0] - size.offset) / LENGTHS[0]

    def sequence_axes(self, value: ir.Value) -> list[int]:
        return [axis for axis, dim in enumerate(self[value].dims) if self.grows(dim)]

    def is_encoded(self, value: ir.Value) -> bool:
        """Whether the tensor is made from the encoder's inputs, and has nothing for each token."""
        reads = self[value].reads
        return bool(reads) and reads.issubset(self.interface.context) and not self.sequence_axes(value)

    def entries(self, value: ir.Value) -> list[Dim] | None:
        """Each element of a small integer tensor, across the trials."""
        lists = []
        for trial in TRIALS:
            if (array := self.value(value, trial)) is None:
                return None
            lists.append(array.ravel().tolist())
        return list(zip(*lists, strict=True)) if len(set(map(len, lists))) == 1 else None

    def agree(self, value: ir.Value) -> bool:
        """False if an element that all trials have, such as a token's position, differs between them."""
        dims = self[value].dims
        if any(self.grows(dim) and not is_tokens(dim) for dim in dims):
            return True
        common = tuple(slice(min(dim)) for dim in dims)
        arrays = [array for trial in TRIALS if (array := self.value(value, trial)) is not None]
        parts = [array[common].astype(np.float64) for array in arrays]
        return all(np.allclose(part, parts[0], rtol=1e-3, atol=1e-5, equal_nan=True) for part in parts)

    def knows(self, node: ir.Node, *places: int) -> bool:
        """Whether the values of the node's inputs at those places, where it has them, are at hand."""
        given = (value for place, value in operands(node) if place in places)
        return all(self.value(value, 0) is not None for value in given)

    def parameter(self, node: ir.Node, name: str, index: int) -> list[int] | None:
        """Integers, in the first trial, that are an attribute in old opsets and an input in new ones."""
        if name in node.attributes:
            return list(np.ravel(node.attributes[name].value).tolist())
        if index >= len(node.inputs) or (value := node.inputs[index]) is None:
            return None
        if (array := self.value(value, 0)) is None:
            raise refusal(f"{describe(node)} takes its {name} from {value.name!r}, whose values are unknown")
        return list(array.ravel().tolist())

    def value(self, wanted: ir.Value, trial: int) -> Array | None:
        """None for what depends on tokens, plugin ops, or tensors that are unloaded or very large."""
        large: dict[tuple[ir.Value, int], Array | None] = {}

        def key(value: ir.Value) -> tuple[ir.Value, int]:
            return value, 0 if self[value].kind == Kind.CONSTANT else trial

        def is_done(value: ir.Value) -> bool:
            return key(value) in self._values or key(value) in large

        def result(value: ir.Value) -> Array | None:
            return self._values.get(key(value), large.get(key(value)))

        def keep(value: ir.Value, array: Array | None) -> None:
            if array is not None and array.size > _MOST_ELEMENTS_KEPT:
                large[key(value)] = array
            else:
                # A view would hold on to all of a large tensor, or to a mapped file.
                self._values[key(value)] = None if array is None else array.copy()

        stack = [wanted]
        while stack:
            value = stack[-1]
            node, facts = value.producer(), self[value]
            if is_done(value):
                stack.pop()
            elif facts.kind == Kind.ACTIVATION or math.prod(facts.shape(trial)) > _MOST_ELEMENTS_COMPUTED:
                keep(value, None)
            elif node is None or node.op_type == "Constant" or is_plugin(node):
                keep(value, _stored(value))
            elif node.op_type in ("Shape", "Size"):
                keep(value, self._measure(node, trial))
            elif missing := [each for _, each in operands(node) if not is_done(each)]:
                stack += missing
            else:
                arrays = self.run(node, {each: result(each) for _, each in operands(node)})
                keep(value, None if arrays is None else arrays[node.outputs.index(value)])
        return result(wanted)

    def run(self, node: ir.Node, known: dict[ir.Value, Array | None]) -> list[Array] | None:
        if is_plugin(node) or any(known[value] is None for _, value in operands(node)):
            return None
        if any(is_unloaded(attribute.value) for attribute in node.attributes.values()):
            return None
        arrays = [v and known.get(v, np.zeros(0, self[v].dtype.numpy())) for v in node.inputs]
        try:
            return self.operators.of(node).run(arrays)  # type: ignore[arg-type]
        except OperatorError as error:
            raise unforeseen(node, error) from error

    def _measure(self, node: ir.Node, trial: int) -> Array:
        shape = self[operand(node, 0)].shape(trial)
        if node.op_type == "Size":
            return np.array(math.prod(shape), np.int64)
        return np.array(shape[node.attributes.get_int("start") : node.attributes.get_int("end")], np.int64)

    def _add_input(self, value: ir.Value) -> None:
        assert value.dtype is not None
        interface = self.interface
        dims = [fixed(dim) if isinstance(dim, int) else self.batches for dim in declared(value)]
        if value in (*interface.per_token, interface.mask, interface.positions):
            dims[1] = LENGTHS
        if value in interface.encoder_axes:
            dims[interface.encoder_axes[value]] = ENCODER_LENGTHS
        kind = Kind.ACTIVATION if value in interface.per_token else Kind.AUXILIARY
        facts = self.facts[value] = Facts(kind, value.dtype, tuple(dims), reads=frozenset([value]))
        if value in (interface.mask, interface.positions, *interface.context_masks):
            for trial in TRIALS:
                row = np.arange(LENGTHS[trial]) if value is interface.positions else 1
                self._values[value, trial] = np.full(facts.shape(trial), row, value.dtype.numpy())


def _stored(value: ir.Value) -> Array | None:
    tensor = stored_tensor(value)
    with refusing_invalid(f"the tensor {value.name!r}"):
        return None if tensor is None or is_unloaded(tensor) else tensor.numpy()
