"""An op in a step, as constants alone, so that it can be a key and torch.compile can trace it."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dlop import _native, _torch_bridge
from dlop._core import dtypes, rules
from dlop._library import by_address
from dlop.library import Op, load
from dlop.torch._primitive import signed
from dlop.torch._public import KEY_BOUND
from dlop.torch._registry import registration_of

STANDARD_FILE = Path(_native.__file__).with_name("lib") / "dlop" / "ops.so"
STANDARD = load(STANDARD_FILE)
# An operand that the caller gives. Any other is the name of a tensor of the module, or None if it is absent.
EXTRA = ""


def is_number(value: object) -> bool:
    """Whether it is an int or a float that an f64 holds exactly."""
    return isinstance(value, float) or (type(value) is int and abs(value) < 2**53)


class Changed:
    """A number that was edited. torch.compile reads it from a tensor, and so compiles only once more."""

    def __init__(self, first: float, value: float) -> None:
        self.first, self.value = first, value
        self.tensor = torch.tensor(value, dtype=torch.float64, device="cpu")


class Stage(NamedTuple):
    op: str
    attributes: tuple[tuple[str, Any], ...] = ()
    operands: tuple[str | None, ...] = ()  # the inputs after the first
    library: str = ""  # its address; empty for the op of a built-in module, which has a plain body
    extra_outputs: int = 0
    is_random: bool = False
    is_view: bool = False  # whether its result is the memory of an input

    def is_built_in(self, *ops: str) -> bool:
        return not self.library and self.op in ops

    def find(self) -> Op:
        return (by_address[int(self.library)] if self.library else STANDARD)[self.op]

    def take(self, first: Any, rest: list[Any]) -> list[Any]:
        """The op's inputs, with None for an absent one. Those after the first are removed from `rest`."""
        return [first, *(None if name is None else rest.pop(0) for name in self.operands)]

    def call(self, name: str, inputs: Sequence[Any], key: Any, unwanted: int) -> list[Any]:
        """Runs the op, or its backward, as a PyTorch operator. It gives the saved outputs too."""
        op = self.find()
        primitive = registration_of(op._library).primitives[name]
        values = rules.plain_attributes(op._handle, dict(self.attributes))
        extras = [
            dtypes.to_torch(values[each["name"]]) if each["type"] == "dtype" else values[each["name"]]
            for each in primitive.forms[0]["attributes"]
        ]
        return primitive.call(
            inputs, extras + [key, 0] * primitive.is_random + [signed(unwanted)] * primitive.takes_unwanted
        )


def only_view(stages: Sequence[Stage]) -> bool:
    """Such stages have no work to fuse, and PyTorch's own views may be written later."""
    return all(stage.is_built_in("make_extra_output", "reshape") for stage in stages)


def written_inputs(stages: Sequence[Stage]) -> list[int]:
    """The positions, among a step's inputs, of those that take a sum."""
    owners = [stage for stage in stages for name in stage.operands if name is not None]
    return [at for at, stage in enumerate(owners, 1) if stage.is_built_in("add_in_place")]


def shielded(inputs: Sequence[Any], written: Sequence[int]) -> list[Any]:
    """With a copy of each input that is also written, since a step reads it as it was beforehand."""
    return [
        each.clone() if at not in written and any(each is inputs[target] for target in written) else each
        for at, each in enumerate(inputs)
    ]


def one_by_one(
    stages: Sequence[Stage], inputs: Sequence[Any], run: Callable[[int, list[Any]], Sequence[Any]]
) -> list[Any]:
    """A step's outputs, where `run(index, inputs)` gives those of one stage as a step of its own."""
    x, *rest = shielded(inputs, written_inputs(stages))
    extra_outputs: list[Any] = []
    for index, stage in enumerate(stages):
        x, *branches = run(index, [each for each in stage.take(x, rest) if each is not None])
        extra_outputs += branches
    return [x, *extra_outputs]


def draw_key(device: torch.device) -> torch.Tensor:
    """As a random operator draws its own, so seeds, checkpointing and CUDA graphs all apply."""
    return torch.randint(KEY_BOUND, (2,), device=device)


def make_tape(
    types: Iterable[tuple[Any, Sequence[int]]], wanted: Sequence[bool], device: torch.device
) -> _torch_bridge.Tape:
    inputs = [
        (dtypes.name_of(dtype), shape, flag) for (dtype, shape), flag in zip(types, wanted, strict=True)
    ]
    return _torch_bridge.Tape(inputs, (device.index or 0) if device.type == "cuda" else None)


# A step's earlier pipelines, by all but their attributes. A number that changes then plans nothing again.
Pipelines = dict[object, _torch_bridge.Pipeline]


def make_pipeline(stages: Sequence[Stage], fuse: bool, earlier: Pipelines) -> _torch_bridge.Pipeline:
    def native(stage: Stage) -> tuple[object, int]:
        absent = sum(2 << at for at, operand in enumerate(stage.operands) if operand is None)
        return _native.stage(stage.find()._handle, dict(stage.attributes)), absent

    def structure(stage: Stage) -> Stage:
        return stage._replace(attributes=tuple(each for each in stage.attributes if not is_number(each[1])))

    key = fuse, *map(structure, stages)
    made = _torch_bridge.Pipeline([*map(native, stages)], written_inputs(stages), fuse, earlier.get(key))
    earlier.setdefault(key, made)
    return made
