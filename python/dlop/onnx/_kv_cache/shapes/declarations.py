"""The shapes that a model's value_info declares, as sizes in each trial."""

import onnx_ir as ir

from dlop.onnx._kv_cache.shapes.interface import declared
from dlop.onnx._kv_cache.shapes.sizes import TRIALS, Dim, fixed


class Declarations:
    def __init__(self, inputs: dict[ir.Value, tuple[Dim, ...]]) -> None:
        self._symbols = {
            dim.value: sizes
            for value, dims in inputs.items()
            for dim, sizes in zip(declared(value), dims, strict=True)
            if isinstance(dim, ir.SymbolicDim) and dim.value
        }
        self._known: dict[str | None, Dim | None] = {None: None}
        self._known.update(self._symbols)

    def dims(self, value: ir.Value) -> list[Dim | None]:
        """None for a size that is no expression, such as `batch*sequence`, in those of the inputs."""
        return [fixed(dim) if isinstance(dim, int) else self._symbolic(dim) for dim in declared(value)]

    def _symbolic(self, dim: ir.SymbolicDim) -> Dim | None:
        if dim.value not in self._known:
            try:
                found = [dim.evaluate({name: d[t] for name, d in self._symbols.items()}) for t in TRIALS]
            except ValueError:  # A name may be any text.
                found = []
            sizes = tuple(size for size in found if isinstance(size, int))
            self._known[dim.value] = sizes if len(sizes) == len(TRIALS) else None
        return self._known[dim.value]
