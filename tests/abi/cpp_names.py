"""The names that the C++ headers offer. Run as a program, it rewrites cpp_names.txt."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toolchain import NATIVE, ROOT, clang, run

Node = dict[str, Any]

PINNED = Path(__file__).with_name("cpp_names.txt")
ENTRIES = [
    "plugin.hpp",
    "elementwise.hpp",
    "rowwise.hpp",
    "simd.hpp",
    "host.hpp",
    "plugin/cuda.hpp",
    "plugin/curand.hpp",
]
# Bodies are skipped, so these are all of CUDA that the declarations need.
_CUDA = {
    "cuda_runtime.h": "#define __global__\nusing cudaStream_t = void*; using cudaError_t = int;",
    "curand_kernel.h": "#define QUALIFIERS\nstruct curandStatePhilox4_32_10_t {};",
}
_SCOPES = {"NamespaceDecl", "CXXRecordDecl", "EnumDecl"}
_WRAPPED = {"CXXRecordDecl", "TypeAliasDecl", "FunctionDecl"}


def _members(scope: Node) -> Iterator[Node]:
    """What it declares in public, but for constructors and operators. A class stands for its template."""
    public = scope.get("tagUsed") != "class"
    for node in scope.get("inner", []):
        if node["kind"] == "AccessSpecDecl":
            public = node["access"] == "public"
        if node["kind"] in ("ClassTemplateDecl", "TypeAliasTemplateDecl", "FriendDecl"):
            *_, node = node, *(each for each in node.get("inner", []) if each["kind"] in _WRAPPED)
        if node["kind"] == "UsingDecl" and scope["kind"] == "NamespaceDecl":
            node = node | {"name": node["name"].rpartition("::")[2]}
        name = node.get("name", "")
        special = name.startswith(("operator", scope["name"] + "<")) or name == scope["name"]
        if public and name.isidentifier() and not special and not node.get("isImplicit"):
            yield node


def _walk(scope: Node, path: str) -> Iterator[tuple[str, Node]]:
    for node in _members(scope):
        # A member that is defined outside its class has been listed already.
        if "parentDeclContextId" in node and scope["kind"] == "NamespaceDecl":
            continue
        yield f"{path}::{node['name']}", node
        if node["kind"] in _SCOPES:
            yield from _walk(node, f"{path}::{node['name']}")


def _objects(text: str) -> Iterator[Node]:
    return (json.loads(each) for each in re.findall(r"(?ms)^\{$.*?^\}", text))


def of_headers(include: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in _CUDA.items():
            Path(scratch, name).write_text(text)
        source = Path(scratch, "names.cpp")
        source.write_text("".join(f"#include <dlop/{entry}>\n" for entry in ENTRIES))
        command = [
            *clang("clang++"),
            "-std=c++17",
            "-I",
            include,
            "-I",
            scratch,
            "-isystem",
            NATIVE / "include",
        ]
        options = ["-skip-function-bodies", "-ast-dump=json", "-ast-dump-filter=dlop"]
        dump = run(
            *command, "-fsyntax-only", *(word for each in options for word in ("-Xclang", each)), source
        )
    nodes = dict(
        found for tree in _objects(dump) if tree["kind"] == "NamespaceDecl" for found in _walk(tree, "dlop")
    )
    names = set(nodes)
    # An alias offers the members of a private class.
    for name, node in nodes.items():
        if node["kind"] == "TypeAliasDecl" and (
            aliased := re.match(r"detail::\w+", node["type"]["qualType"])
        ):
            owner = f"dlop::{aliased[0]}::"
            names |= {f"{name}::{each.removeprefix(owner)}" for each in nodes if each.startswith(owner)}
    for path in include.rglob("*.hpp"):
        names.update(re.findall(r"#define (\w+)", path.read_text(encoding="utf-8")))
    return sorted(name for name in names if not re.search(r"::detail\b|_$", name))


if __name__ == "__main__":
    PINNED.write_text("".join(f"{name}\n" for name in of_headers(ROOT / "include")))
