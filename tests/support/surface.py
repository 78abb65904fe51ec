"""What the package and the command promise, a line for each. Run as a program, it rewrites surface.txt."""

import inspect
import json
import runpy
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import torch
from toolchain import PLUGINS, ROOT, source_of

import dlop
from dlop._cli import make_parsers

PROMISED = ROOT / "tests/python/promises/surface.txt"
_api_page = runpy.run_path(str(ROOT / "scripts/write_api_page.py"))
public_modules, parameters = _api_page["public_modules"], _api_page["parameters"]
_OPERATORS = {"__call__", "__contains__", "__getitem__", "__iter__", "__len__", "forward"}


def shown(names):
    return sorted(name for name in names if not name.startswith("_"))


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "dlop"


def _bases(cls):
    """The nearest ones that a user can name."""
    named = [base for base in cls.__mro__[1:] if not _is_ours(base) or "._" not in base.__module__]
    for base in named:
        if base is not object and not any(base in other.__mro__[1:] for other in named):
            package = "torch.nn" if base.__module__.startswith("torch.nn") else base.__module__
            yield f"{package}.{base.__name__}".removeprefix("builtins.")


def _members(name, cls):
    """Another library's members are that library's to promise, but for the ways to call an object."""
    ours = {member for base in cls.__mro__ if _is_ours(base) for member in vars(base)}
    foreign = {member for base in cls.__mro__ if not _is_ours(base) for member in vars(base)}
    for member in [*shown(ours - foreign - _OPERATORS), *sorted(ours & _OPERATORS)]:
        thing = getattr(cls, member)
        yield f"{name}.{member}{parameters(thing) if callable(thing) and member[0] != '_' else ''}"


def _class(name, cls):
    constructor = cls.__new__ if issubclass(cls, tuple) else cls.__init__
    is_own = any(_is_ours(base) and constructor.__name__ in vars(base) for base in cls.__mro__)
    if is_own and cls not in (dlop.library.Library, dlop.library.Op):
        yield name + parameters(cls if issubclass(cls, tuple) else constructor)
    else:
        yield name
    yield from (f"{name} derives from {base}" for base in _bases(cls))
    yield from _members(name, cls)


def _modules():
    for module in public_modules():
        for name in shown(dir(module)):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing):
                yield from _class(path, thing)
            else:
                yield path + (parameters(thing) if callable(thing) else "")


def _twice(x):
    return 2 * x


def _objects():
    """The attributes that constructors set, and the objects whose classes have no public name."""
    lib, nn = dlop.library.compile(source_of("basics")), dlop.nn
    made = [
        dlop.Constant(np.ones(1)),
        dlop.RowSparse(np.zeros(1, int), np.ones(1), (1,)),
        dlop.onnx.KeyValueCacheInjector(),
        lib,
        lib.square,
        *(nn.Bias(1), nn.ConstantScale(2), nn.GEGLU(), nn.Op(lib.square), nn.Reshape([1]), nn.Sequential()),
    ]
    objects = {f"{type(each).__module__}.{type(each).__name__}": each for each in made}
    unnamed = {
        "dlop.elementwise(f)": dlop.elementwise(_twice),
        "dlop.jax.register(lib).OP": dlop.jax.register(lib).square,
    }
    for name, each in (objects | unnamed).items():
        own = {*vars(each), *getattr(each, "_parameters", ())} - {*vars(torch.nn.Module()), *lib.__all__}
        yield from (f"{name}.{attribute}" for attribute in shown(own))
    for name, each in unnamed.items():
        yield from _members(name, type(each))


def _options():
    command, subcommands = make_parsers()
    for parser in command, *subcommands.values():
        words = [parser.prog]
        for action in parser._actions:
            value = "" if action.nargs == 0 else f" {action.metavar}" + "..." * (action.nargs in ("*", "+"))
            if not action.option_strings:
                words.append(value.strip())
            for option in action.option_strings:
                yield f"{parser.prog} {option}{value}" + " (required)" * action.required
        yield " ".join(words)


def _fields(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _fields(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _fields(f"{path}.{key}", item)


def _json():
    def dlop_command(*words):
        return subprocess.run([sys.executable, "-m", "dlop", *words], stdout=subprocess.PIPE).stdout

    with tempfile.TemporaryDirectory() as folder:
        faulty = Path(folder, "faulty.so")
        dlop_command("build", PLUGINS / "faulty/false_reuse.c", "-o", faulty)
        for command, *words in [
            ("inspect", dlop.library.compile(source_of("bindings")).__file__),
            ("check", faulty, "--device", "cpu"),
            ("bench", faulty, "reverse", "--call", "x: [4]"),
        ]:
            yield from _fields(
                f"dlop {command} --json: ", json.loads(dlop_command(command, *words, "--json"))
            )


def _extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return (f"dlop[{extra}]" for extra in project["optional-dependencies"])


def current():
    return {*_modules(), *_objects(), *_options(), *_json(), *_extras()}


if __name__ == "__main__":
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(current())), encoding="utf-8")
