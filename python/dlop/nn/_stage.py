"""An op in a pipeline, as constants alone, so that it can be a key and torch.compile can trace it."""

from pathlib import Path
from typing import Any, NamedTuple

import dlop
from dlop import _native, _torch_bridge
from dlop._library import by_address
from dlop.library import Op, load
from dlop.torch import _runtime  # noqa: F401  (it opens the bridge)

STANDARD = load(Path(dlop.__file__).with_name("lib") / "dlop" / "ops.so")
STANDARD_ADDRESS = str(STANDARD.__address__)
# An operand that the caller gives. Any other is the name of a tensor of the module, or None if it is absent.
EXTRA = ""


class Stage(NamedTuple):
    op: str
    attributes: tuple[tuple[str, Any], ...] = ()
    operands: tuple[str | None, ...] = ()  # the inputs after the first
    library: str = STANDARD_ADDRESS

    def find(self) -> Op:
        return by_address[int(self.library)][self.op]


def make_pipeline(stages: tuple[Stage, ...], written: list[int], fuse: bool) -> _torch_bridge.Pipeline:
    def native(stage: Stage) -> tuple[object, int]:
        absent = sum(2 << at for at, operand in enumerate(stage.operands) if operand is None)
        return _native.stage(stage.find()._handle, dict(stage.attributes)), absent

    return _torch_bridge.Pipeline([native(stage) for stage in stages], written, fuse)
