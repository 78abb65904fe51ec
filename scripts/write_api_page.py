"""Write docs/api.md from the signatures and docstrings of all that the package lists in an `__all__`."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import dlop

PAGE = Path(__file__).resolve().parent.parent / "docs/api.md"
OPENING = """<!-- scripts/write_api_page.py writes this page. Edit the docstrings instead. -->

# Python API

This page lists every public name of the package. `import dlop` is enough to reach them all, since a module
that needs a framework is imported when you first use it:

```python
import dlop

lib = dlop.library.compile("examples/basics")
assert lib.square.infer(("f32", (2, 3))) == dlop.TensorType("f32", (2, 3))
```

[Python](python.md) has the rules for calls and arrays, and says
[what else is public](python.md#what-is-public).
"""


def public_modules() -> list[ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(dlop.__path__))
    return [dlop, *(importlib.import_module(f"dlop.{name}") for name in names if not name.startswith("_"))]


def docstring(name: str, thing: Any) -> str:
    if not thing.__doc__:
        raise ValueError(f"{name} is public, and needs a docstring")
    return inspect.cleandoc(thing.__doc__)


def parameters(function: Any) -> str:
    """Without annotations, whose spelling varies with the version of Python."""
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return str(inspect.Signature(bare))


def members(name: str, cls: type) -> Iterator[str]:
    """The methods and properties that dlop adds, leaving out overrides of another library's."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("dlop")]
    foreign = {member for base in cls.__mro__ if base not in ours for member in vars(base)}
    for member in sorted({member for base in ours for member in vars(base)} - foreign):
        thing = getattr(cls, member)
        is_property = isinstance(thing, property | functools.cached_property)
        if not member.startswith("_") and (is_property or callable(thing)):
            summary = " ".join(docstring(f"{name}.{member}", thing).split())
            yield f"- `{member}{'' if is_property else parameters(thing)}`: {summary}"


def entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"Derives from {', '.join(f'`{base.__name__}`' for base in thing.__bases__)}."
    elif thing not in (dlop.library.Library, dlop.library.Op):  # only `load` and `compile` make these
        constructor = thing.__init__ if inspect.isclass(thing) and not issubclass(thing, tuple) else thing
        # By its class, since torch.compile replaces the function.
        owners = [each for each in getattr(thing, "__mro__", ()) if "__init__" in vars(each)]
        inherits_torch_module = bool(owners) and owners[0].__name__ == "Module"
        yield f"`{thing.__name__}{'()' if inherits_torch_module else parameters(constructor)}`"
    yield docstring(name, thing)
    if inspect.isclass(thing):
        yield "\n".join(members(name, thing))
    elif thing is dlop.elementwise:
        yield "You call the result like an op. It also has these members:"
        yield "\n".join(members(name, importlib.import_module(thing.__module__).Generated))


def page() -> str:
    parts = [OPENING.rstrip()]
    for module in public_modules():
        parts += [f"## `{module.__name__}`", docstring(module.__name__, module)]
        for name in sorted(module.__all__):
            if not inspect.ismodule(thing := getattr(module, name)):
                parts += entry(f"{module.__name__}.{name}", thing)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
