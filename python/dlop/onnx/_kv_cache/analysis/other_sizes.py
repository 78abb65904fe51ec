"""Which elements of a tensor would differ with another batch size, or another length of the encoder.

A slope is found from the elements of the first trial. For these elements, that trial does not speak for
every input: `E > 30` is false in all trials.
"""

import enum
import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.analysis.axes import ELEMENTWISE, RESHAPES, axis_map
from dlop.onnx._kv_cache.shapes.sizes import Dim
from dlop.onnx._kv_cache.shapes.trials import Trials, operand, operands
from dlop.onnx._operators import Array

_MOVES = ("Concat", "Gather", "Slice", "Split", "Transpose")


class Dependence(enum.IntEnum):
    NONE = 0
    PRODUCT = 1
    """The element is a product of sizes, indices and constants, so a trial shows whether it is always 0."""
    ANY = 2


class OtherSizes:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._found: dict[ir.Value, Array] = {}

    def of(self, value: ir.Value) -> Array:
        """The `Dependence` of each element in the first trial."""
        return np.broadcast_to(self._found.get(value, Dependence.NONE), self._trials[value].shape(0))

    def change(self, value: ir.Value) -> bool:
        return value in self._found

    def visit(self, node: ir.Node) -> None:
        for output, found in zip(node.outputs, self._outputs(node), strict=True):
            if np.any(found):
                self._found[output] = np.asarray(found, np.int64)

    def _varies(self, dim: Dim) -> bool:
        size = self._trials.fit(dim)
        return size is None or size.by_batch or size.by_encoder

    def _outputs(self, node: ir.Node) -> Sequence[Array | Dependence]:
        trials, op_type = self._trials, "" if node.domain else node.op_type
        if op_type in ("Shape", "Size"):
            sizes = [self._of_size(entry) for entry in trials.entries(node.outputs[0]) or []]
            return [np.reshape(sizes, trials[node.outputs[0]].shape(0))]
        if op_type == "ConstantOfShape":
            return [Dependence.NONE]
        if op_type in RESHAPES:
            return [self.of(operand(node, 0)).reshape(trials[node.outputs[0]].shape(0))]
        if op_type == "Expand":
            return [self.of(operand(node, 0))]
        changed = [place for place, value in operands(node) if self.change(value)]
        if op_type == "Range" and changed == [1]:
            return [Dependence.PRODUCT]
        if op_type in ELEMENTWISE and changed and "Quantize" not in op_type:
            found = functools.reduce(np.maximum, (self.of(value) for _, value in operands(node)))
            return [found if self._keeps_products(node) else (found > 0) * Dependence.ANY] * len(node.outputs)
        if self._reads_along_another_size(node):
            return [Dependence.ANY] * len(node.outputs)
        if changed and op_type in _MOVES and (changed == [0] or op_type == "Concat"):
            known = {
                value: self.of(value) if place == 0 or op_type == "Concat" else trials.value(value, 0)
                for place, value in operands(node)
            }
            if moved := trials.run(node, known):
                return moved
        return [Dependence.ANY if changed else Dependence.NONE] * len(node.outputs)

    def _of_size(self, dim: Dim) -> Dependence:
        if not self._varies(dim):
            return Dependence.NONE
        size = self._trials.fit(dim)
        return Dependence.PRODUCT if size and not size.offset else Dependence.ANY

    def _keeps_products(self, node: ir.Node) -> bool:
        if node.op_type in ("Cast", "CastLike"):
            source, result = (self._trials[value].dtype for value in (operand(node, 0), node.outputs[0]))
            return source.is_integer() and result != ir.DataType.BOOL
        return node.op_type in ("Identity", "Mul", "Neg")

    def _reads_along_another_size(self, node: ir.Node) -> bool:
        """As a sum over the batch does."""
        return any(
            self._varies(dim) and axis not in (axis_map(node, place, self._trials) or {})
            for place, value in operands(node)
            for axis, dim in enumerate(self._trials[value].dims)
        )
