"""What `substitute` returns: a function like the given one, or a second face of the given module."""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from dlop._core.op import Op
from dlop._substitute.ops import ops_of
from dlop._substitute.report import Report
from dlop.torch._runtime import ArgumentError

if TYPE_CHECKING:
    from dlop.torch._substitute.tracing import Substitution

Model = TypeVar("Model", bound=Callable[..., Any])

# A wrapper that is put there, as by `Module.compile`, is meant for one of the two modules alone.
_CALLS = "forward", "_compiled_call_impl"


def _substitution(function: Callable[..., Any], ops: list[Op]) -> "Substitution":
    from dlop.torch._substitute.tracing import Substitution  # it may import Dynamo, which takes seconds

    return Substitution(function, ops)


def _module(original: torch.nn.Module, ops: list[Op]) -> torch.nn.Module:
    """An instance of a subclass with the original's very `__dict__`, so the two have one state."""
    base: Any = type(original)
    patched = vars(original).get("forward")

    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return base.forward(self, *args, **kwargs) if patched is None else patched(*args, **kwargs)

    def set_attribute(self: torch.nn.Module, name: str, value: Any) -> None:
        if name in _CALLS:
            object.__setattr__(self, "__dict__", dict(vars(self)))
        elif vars(self) is not vars(original) and self is module:
            setattr(original, name, value)
        base.__setattr__(self, name, value)

    substitution = _substitution(forward, ops)
    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__setattr__": set_attribute,
        "__reduce_ex__": lambda *_: (substitute, (original, ops)),
        "__deepcopy__": lambda _, memo: substitute(copy.deepcopy(original, memo), ops),
        "forward": functools.wraps(base.forward, updated=())(substitution.call),
        "_dlop_report": substitution.report,
    }
    module: torch.nn.Module = object.__new__(type(base)(base.__name__, (base,), members))
    state = vars(original)
    if any(state.get(name) for name in _CALLS):
        state = {name: value for name, value in state.items() if name not in _CALLS}
    object.__setattr__(module, "__dict__", state)
    return module


def substitute(model: Model, ops: object) -> Model:
    """A module or a function like `model`, in which `ops` run wherever it computes what they do.

    `ops` is an op, a generated function, a library, or a list of those. The search runs at the first call,
    and again when a call takes a new path. A region is replaced only if its values and gradients agree with
    the op's on many inputs. A module shares its parameters and all its other state with `model`, which runs
    as before.
    """
    found = ops_of(ops, "substitute")
    if not callable(model) or isinstance(model, type | torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise ArgumentError(
            f"substitute: 'model' must be a module or a function, in Python; got {type(model).__name__}"
        )
    if isinstance(model, torch.nn.Module):
        return cast(Model, _module(model, found))
    substitution = _substitution(model, found)
    function = functools.wraps(model, updated=())(substitution.call)
    function._dlop_report = substitution.report  # type: ignore[attr-defined]
    return cast(Model, function)


def report(substituted: Callable[..., Any]) -> Report:
    """What the calls of a result of `substitute` have found so far. Print it, or read its members.

    `sites` has each place's `op`, `where`, `replaced`, `attributes` and `error`, and `counts` their number
    for each op. For each op with no site, `misses` has the nearest region's `where` and `operations`, and
    `why` it stays. `seconds` is the time that the search has taken.
    """
    found = getattr(substituted, "_dlop_report", None)
    if not isinstance(found, Report):
        raise ArgumentError(
            f"report: 'substituted' must come from dlop.torch.substitute; got {type(substituted).__name__}"
        )
    return found
