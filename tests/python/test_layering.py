"""Dependencies point one way, and libdlop stays small in what it needs and offers."""

import re
import subprocess
from pathlib import Path

import pytest

import dlop

ROOT = Path(__file__).resolve().parents[2]
LIBDLOP = Path(dlop.__file__).parent / "lib/libdlop.so"

BASE = ["lib_api.h", "base/"]
PLUGIN = ["lib_api.h", "dlop/plugin", "dlop/elementwise.hpp", "dlop/rowwise.hpp", "dlop/simd.hpp"]
EXPR = ["dlop/plugin/body.h", "dlop/plugin/elementwise", "expr/"]
EMBEDDER = ["lib_api.h", "dlop/host."]
CHECK = [
    *BASE,
    "dlop/host.",
    "dlop/plugin/check.h",
    "dlop/plugin/half.hpp",
    "registry/",
    "rules/",
    "check/base/",
]
# What the files under each path may include of the project's. The longest path that matches decides.
# The registry and the host fill in host.h's structs, so they see that header.
MAY_INCLUDE = {
    "include/lib_api.h": [],
    "include/dlop/plugin": PLUGIN,
    "include/dlop/elementwise.hpp": PLUGIN,
    "include/dlop/rowwise.hpp": PLUGIN,
    "include/dlop/simd.hpp": PLUGIN,
    "include/dlop/host": EMBEDDER,
    "src/base/": BASE,
    "src/expr/": [*BASE, *EXPR],
    "src/backend/": [*BASE, *EXPR, "backend/", "dlop/plugin/activations.hpp", "dlop/plugin/half.hpp"],
    "src/backend/cpu/": [
        *BASE,
        *EXPR,
        "backend/",
        *(f"dlop/plugin/{each}" for each in ("activations.hpp", "cpu.h", "half.hpp", "simd/")),
    ],
    "src/registry/": [
        *BASE,
        *EXPR,
        "dlop/host.h",
        "dlop/plugin/fusion.h",
        "dlop/plugin/tangent.h",
        "registry/",
        "rules/places.h",
    ],
    "src/rules/": [*BASE, "dlop/host.h", "dlop/plugin/only_for.h", "registry/", "rules/"],
    "src/rules/places.h": ["dlop/host.h"],
    "src/host/": [
        *BASE,
        *EXPR,
        "dlop/host.h",
        "dlop/plugin/fused_gemm.h",
        "dlop/plugin/scaled_gemm.h",
        "registry/",
        "rules/",
        "backend/backend.h",
        "backend/elementwise.h",
        "backend/rows.h",
        "host/",
    ],
    "src/fuser/": [*BASE, *EXPR, "dlop/host.h", "registry/", "rules/", "host/", "fuser/"],
    "src/capi/": [*BASE, "dlop/host.h", "registry/", "host/", "fuser/", "capi/"],
    "src/check/base/": CHECK,
    "src/check/calls/": [*CHECK, "check/calls/"],
    "src/check/running/": [*CHECK, "check/calls/", "check/running/"],
    "src/check/judging/": [*CHECK, "check/calls/", "check/running/", "check/judging/", "expr/elementwise.h"],
    "src/check/reporting/": [*CHECK, "check/reporting/"],
    "src/check/": [*CHECK, "check/"],
    "python/": [*EMBEDDER, "base/error.h", "expr/", "registry/", "rules/"],
    "bridges/": [*EMBEDDER, "dlop/plugin/half.hpp", "rules/places.h"],
    "ops/": PLUGIN,
    "examples/": PLUGIN,
    "examples/embed/": EMBEDDER,
}
NATIVE_FILES = [
    path
    for folder in ("include", "src", "python", "examples", "bridges", "ops")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in {".c", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
]


def test_includes_point_one_way():
    assert len(NATIVE_FILES) > 50
    faults = []
    for path in NATIVE_FILES:
        name = path.relative_to(ROOT).as_posix()
        allowed = MAY_INCLUDE[max((start for start in MAY_INCLUDE if name.startswith(start)), key=len)]
        for header in re.findall(
            r'^#\s*include\s*[<"](.+)[>"]', path.read_text(encoding="utf-8"), re.MULTILINE
        ):
            shared = (ROOT / "src" / header).exists() or (ROOT / "include" / header).exists()
            if ".." in header or (shared and not header.startswith(tuple(allowed))):
                faults.append(f"{name} includes {header}")
    assert faults == []


def test_libdlop_needs_only_the_c_and_cxx_runtimes():
    dynamic = subprocess.check_output(["readelf", "-d", LIBDLOP], text=True)
    needed = {name.split(".so")[0] for name in re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic)}
    assert "libc" in needed
    assert {name for name in needed if not name.startswith("ld-linux")} <= {
        "libc", "libm", "libdl", "libpthread", "libgcc_s", "libstdc++"
    }  # fmt: skip


def test_libdlop_exports_just_what_host_h_declares():
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", LIBDLOP], text=True)
    header = (ROOT / "include/dlop/host.h").read_text(encoding="utf-8")
    assert {line.split()[-1] for line in symbols.splitlines()} == set(
        re.findall(r"DLOP_API .*?(dlop_\w+)\(", header)
    )


@pytest.mark.parametrize(
    ("header", "standard"), [("host.h", "c99"), ("host.hpp", "c++17"), ("host.hpp", "c++20")]
)
def test_host_headers_stand_alone(header, standard):
    include = LIBDLOP.parent.parent / "include"
    language = "c++" if "+" in standard else "c"
    flags = [f"-std={standard}", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", f"-I{include}"]
    done = subprocess.run(
        ["cc", *flags, "-x", language, "-"],
        input=f"#include <dlop/{header}>\n",
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
