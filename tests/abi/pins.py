"""What the public C headers promise, as names and values. Run as a program, it rewrites pins.txt."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolchain import NATIVE, ROOT, clang, run

import dlop

Pins = dict[str, str]

PINNED = Path(__file__).with_name("pins.txt")
LIBDLOP = Path(dlop.__file__).parent / "lib/libdlop.so"
# Names that end in an underscore are private. The ABI's version grows.
_PUBLIC = re.compile(r"(?!DLOP_ABI_VERSION)(DLOP_|Dlop|dlop_)\w*[^_]|DLTensor|DLDevice|DLDataType")


def _fields(record: dict[str, Any], struct: str, path: str = "") -> Iterator[tuple[str, str, str]]:
    nested = None
    for node in record["inner"]:
        if node["kind"] == "RecordDecl":
            nested = node
        elif node["kind"] == "FieldDecl" and nested:
            yield from _fields(nested, struct, f"{path}{node['name']}.")
            nested = None
        elif node["kind"] == "FieldDecl":
            field = path + node["name"]
            yield f"{struct}.{field}", f"offsetof({struct}, {field})", node["type"]["qualType"]


def _declarations(nodes: list[dict[str, Any]]) -> Iterator[tuple[str, str, str]]:
    """Each one's name, a C expression for its number if it has one, and its type."""
    record = None
    for node in nodes:
        kind, name = node["kind"], node.get("name", "")
        if kind == "EnumDecl":
            yield from ((item["name"], item["name"], "") for item in node["inner"] if "name" in item)
        elif kind == "RecordDecl" and not name:
            record = node
        elif kind == "FunctionDecl" or (kind == "TypedefDecl" and "struct " not in node["type"]["qualType"]):
            yield name, "", node["type"]["qualType"]
        elif node.get("completeDefinition") or (kind == "TypedefDecl" and record):
            yield name, f"sizeof({name})", "bytes"
            yield from _fields(record if kind == "TypedefDecl" else node, name)
        if name:
            record = None


def of_headers(include: Path) -> Pins:
    """Clang lists the declarations, and the system's compiler measures them."""
    flags = ["-std=c99", "-I", include, "-isystem", NATIVE / "include"]
    includes = "".join(f"#include <{path.relative_to(include)}>\n" for path in sorted(include.rglob("*.h")))
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(scratch, "pins.c"), Path(scratch, "pins")
        source.write_text(includes)
        tree = json.loads(run(*clang(), *flags, "-fsyntax-only", "-Xclang", "-ast-dump=json", source))
        macros = re.findall(r"#define (\w+)(.*)", run("cc", *flags, "-dM", "-E", source))
        found = [item for item in _declarations(tree["inner"]) if _PUBLIC.fullmatch(item[0].split(".")[0])]
        prints = "".join(f'printf("%lld\\n", (long long){number or 0});' for _, number, _ in found)
        source.write_text(f"{includes}#include <stdio.h>\nint main(void) {{ {prints} }}")
        run("cc", *flags, source, "-o", program)
        values = run(program).split()
    pins = {name: text.strip() for name, text in sorted(macros) if _PUBLIC.fullmatch(name)}
    for (name, number, kind), value in zip(found, values, strict=True):
        pins[name] = f"{value if number else ''} {kind}".strip()
    return pins


def current() -> Pins:
    exports = run("nm", "-D", "--defined-only", "--just-symbols", LIBDLOP).split()
    (soname,) = re.findall(r"SONAME +(\S+)", run("objdump", "-p", LIBDLOP))
    return of_headers(ROOT / "include") | {f"export {name}": soname for name in sorted(exports)}


def read() -> Pins:
    return dict(line.split(" = ", 1) for line in PINNED.read_text().splitlines())


def breaks(old: Pins, new: Pins) -> list[str]:
    """A struct that starts with its size may grow. A new field must lie past its old end, padding and all."""

    def number(text: str) -> int:
        return int(text.split()[0])

    faults = []
    for name, value in old.items():
        grew = f"{name}.struct_size" in old and name in new and number(new[name]) > number(value)
        if new.get(name) != value and not grew:
            faults.append(f"{name} was {value}, and is {new.get(name, 'gone')}")
    for name in new.keys() - old.keys():
        owner = name.rpartition(".")[0]
        if owner in old and number(new[name]) < number(old[owner]):
            faults.append(f"{name} lies within the old {old[owner]} of {owner}")
    return faults


if __name__ == "__main__":
    PINNED.write_text("".join(f"{name} = {value}\n" for name, value in current().items()))
