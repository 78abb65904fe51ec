"""Any plugin's op as a module."""

from collections.abc import Sequence
from typing import Any

import torch

from dlop import library
from dlop._core import rules
from dlop._generated import Generated
from dlop.nn._modules.base import Fusible, gather, operands_of
from dlop.nn._steps import bodies, compiled
from dlop.nn._steps.stage import EXTRA, Stage
from dlop.torch._runtime import ArgumentError


def _irregularity(op: library.Op) -> str:
    """Why a step cannot hold it. Such an op runs on its own, through `torch.ops`."""
    form = op._forms[0]
    backward = op._library[form["backward"]]._forms[0] if form["backward"] else form
    params = *form["inputs"], *form["outputs"], *backward["outputs"]
    faults = {
        "a sparse tensor": len(op._forms) > 1 or any(param["format"] != "dense" for param in params),
        "a list of tensors": any(param["variadic"] for param in params),
        "an input that it writes": any(param["mut"] for param in form["inputs"]),
        "an optional output": any(param["optional"] and not param["saved"] for param in form["outputs"]),
        "an output whose size depends on the data": any(param["data_dependent"] for param in params),
    }
    return next((f"it has {fault}" for fault, is_there in faults.items() if is_there), "")


def _plain(op: library.Op, attributes: dict[str, Any]) -> dict[str, Any]:
    """A module keeps its attributes' values, so it would miss a later write to a tensor."""
    for name, value in attributes.items():
        if any(isinstance(x, torch.Tensor) for x in (value if isinstance(value, list | tuple) else (value,))):
            raise ArgumentError(
                f"{op.__name__}: '{name}' must be a number in a module; got a tensor. Pass its .item(), "
                "and set the attribute when it changes"
            )
    return rules.plain_attributes(op._handle, attributes)


class Op(Fusible):
    """Wraps a library's op, or a generated op, as a module. Its first input and output join the chain.

    Use keywords to set the op's attributes, and to give it tensors that the module owns. A `Parameter`
    becomes a parameter, and any other tensor a buffer. The op's remaining required inputs become extra
    inputs, and so does an optional input for which you pass `...`. Its remaining outputs become extra
    outputs. To change an attribute later, write `module.lr = 0.1`.
    """

    def __init__(self, op: library.Op | Generated, /, **named: Any) -> None:
        super().__init__()
        if not isinstance(op, library.Op | Generated):
            raise ArgumentError(
                f"Op: 'op' must be an op of a library, or a generated one; got {type(op).__name__}"
            )
        # A generated function pickles by name, where its op would name a file in a cache.
        self._source = op
        op = self._find()
        form = op._forms[0]
        shown = [param for param in form["outputs"] if not param["saved"]]
        if not form["inputs"] or not shown:
            raise ArgumentError(
                f"Op: {op.__name__} must have an input and an output; got {form['signature']}"
            )
        known = [each["name"] for each in form["inputs"][1:]] + [each["name"] for each in form["attributes"]]
        for name in named.keys() - known:
            raise ArgumentError(f"Op: {op.__name__} takes {', '.join(known) or 'no keywords'}; got '{name}'")

        self._operands = tuple(
            self._adopt(param["name"], named.pop(param["name"], None if param["optional"] else ...))
            for param in form["inputs"][1:]
        )
        plain = _plain(op, named)
        self._attributes = tuple((name, plain[name]) for name in named)
        self._describe()

    def _find(self) -> library.Op:
        return self._source._op if isinstance(self._source, Generated) else self._source

    def _describe(self) -> None:
        """Notes the op as constants, which torch.compile can trace, and which hold only in this process."""
        op = self._find()
        first, *others = (param for param in op._forms[0]["outputs"] if not param["saved"])
        self._name, self._address, self._irregularity = op.__name__, op._address, _irregularity(op)
        self._traits = len(others), op._forms[0]["draws"] > 0, first["views"] is not None
        form = op._forms[0]
        wired = op._library[form["backward"]]._forms[0]["attributes"] if form["backward"] else []
        attributes = *form["attributes"], *(each for each in wired if each["role"] != "free")
        # Not those, such as `to`, whose names a module needs for something else.
        self._roles = {
            each["name"]: each["role"]
            for each in attributes
            if each["name"] != "training" and not hasattr(type(self), each["name"])
        }
        values = rules.plain_attributes(op._handle, dict(self._latest()))
        self.__dict__.update({name: values[name] for name in self._roles})

    def _latest(self) -> tuple[tuple[str, Any], ...]:
        changed = dict(self._changed)
        return tuple((name, changed[name].value if name in changed else x) for name, x in self._attributes)

    def _adopt(self, name: str, value: object) -> str | None:
        if value is None or value is ...:
            return None if value is None else EXTRA
        if not isinstance(value, torch.Tensor):
            raise ArgumentError(f"Op: '{name}' must be a tensor, None or ...; got {type(value).__name__}")
        if isinstance(value, torch.nn.Parameter):
            self.register_parameter(name, value)
        else:
            self.register_buffer(name, value)
        return name

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_roles", ()):
            given = dict(self._attributes)
            old, value = (_plain(self._find(), each)[name] for each in (given, given | {name: value}))
            self._note_edit(name, old, value if self._roles[name] == "free" else None)
            # torch.compile guards all of `_attributes`, so a number that changes keeps its first value there.
            self._attributes = tuple((given | {name: old if name in dict(self._changed) else value}).items())
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._describe()

    def extra_repr(self) -> str:
        attributes = (f"{name}={value!r}" for name, value in self._latest())
        return ", ".join([self._find().__qualname__, *attributes])

    def _stage(self) -> Stage:
        if torch.compiler.is_dynamo_compiling():
            attributes = tuple([(name, self._traced(name) or value) for name, value in self._attributes])
        else:
            attributes = self._latest()
        return Stage(self._name, attributes, self._operands, self._address, *self._traits)

    def _writes_input(self) -> bool:
        return False

    def _why_alone(self) -> str:
        return self._irregularity

    def _run(self, x: Any, extras: Sequence[Any]) -> Any:
        if not self._irregularity:
            return super()._run(x, extras)
        stage = compiled.with_latest_numbers(self._stage())
        return bodies.forward(stage, gather(x, operands_of(self, stage), extras), None)

    def _check_call(self, x: object, extras: Sequence[object], expected: int) -> None:
        # The op itself checks a list or a sparse array.
        if not self._irregularity or len(extras) != expected:
            super()._check_call(x, extras, expected)
