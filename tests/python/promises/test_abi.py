"""What was built against a released header, by any compiler, keeps working."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import philox_reference as reference
import pins
import pytest
from toolchain import NATIVE, ROOT, WARNINGS, clang, run, tool

import dlop

ABI = ROOT / "tests/abi"
TODAY = ROOT / "include"
RELEASES = sorted(ABI.glob("[0-9]*"))

LIBCXX = ["-nostdinc++", "-isystem", NATIVE / "include/c++/v1", "-nodefaultlibs", f"-Wl,-rpath,{NATIVE}/lib"]
LIBCXX += [f"-L{NATIVE}/lib", "-l:libc++.so.1", "-l:libc++abi.so.1", "-lc", "-lgcc_s", "-lgcc"]
# By the size of its std::string.
RUNTIMES = {8: ["-D_GLIBCXX_USE_CXX11_ABI=0"], 32: ["-D_GLIBCXX_USE_CXX11_ABI=1"], 24: LIBCXX}


def headers(include):
    return ["-I", include, "-isystem", NATIVE / "include", *WARNINGS]


def edited_headers(folder, pattern, replacement):
    copy = shutil.copytree(TODAY, folder / "include")
    texts = {path: re.subn(pattern, replacement, path.read_text()) for path in copy.rglob("*.h")}
    assert any(count for _, count in texts.values())
    for path, (text, _) in texts.items():
        path.write_text(text)
    return copy


def longer_headers(folder):
    """Every struct that may grow has done so."""
    return edited_headers(folder, r"(?s)(size_t struct_size;.*?)\n}", r"\1\n  int64_t later[3];\n}")


@pytest.fixture(scope="module")
def today():
    return pins.current()


def test_the_pins_hold(today):
    assert len(pins.read()) > 400
    assert pins.breaks(pins.read(), today) == []


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_release_s_promises_hold(release, today):
    assert pins.breaks(pins.of_headers(release), today) == []


def test_the_pins_let_structs_grow(tmp_path):
    assert pins.breaks(pins.of_headers(TODAY), pins.of_headers(longer_headers(tmp_path))) == []


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        ("uint64_t identity;", "uint64_t first, identity;", "DlopTensor.identity was 88 uint64_t, and is 96"),
        ("double alpha;", "int64_t alpha;", "DlopGemm.alpha was 40 double, and is 40 int64_t"),
        ("} DlopCall;", "int32_t more; } DlopCall;", "DlopCall.more lies within the old 72 bytes"),
        ("} DlopWire;", "int32_t more; } DlopWire;", "DlopWire was 8 bytes, and is 12 bytes"),
        ("DLOP_OPCODE_ERF = 46", "DLOP_OPCODE_ERF = 48", "DLOP_OPCODE_ERF was 46, and is 48"),
        ("DLOP_TILE_STEP 16", "DLOP_TILE_STEP 32", "DLOP_TILE_STEP was 16, and is 32"),
        (r"dlop_wait\(", "dlop_await(", "and is gone"),
    ],
)
def test_the_pins_catch_a_break(today, tmp_path, pattern, replacement, fault):
    declared = {name: value for name, value in today.items() if not name.startswith("export ")}
    faults = pins.breaks(declared, pins.of_headers(edited_headers(tmp_path, pattern, replacement)))
    assert any(fault in each for each in faults)


def expected_line(name, built_by):
    x = np.array([[1, 2], [3, 4]])
    noise = 2 * reference.uniform(reference.bits(7, 0, 0, 3))
    affine, negated, noise = (
        " ".join(f"{value:.6g}" for value in y.flat) for y in (10 * x @ x + 1, -x, noise)
    )
    return (
        f"{name} 5 f32[K, N] scale 1 | {affine} | {negated} | 1 addition | {noise} | 3 built_by: {built_by}"
    )


def build_plugins(folder, commands):
    """`commands` has a compiler and its flags for each library's name."""

    def build(name):
        compiler, flags = commands[name]
        output = folder / f"{name}.so"
        run(
            *compiler,
            "-shared",
            "-fPIC",
            f'-DNAME="{name}"',
            ABI / "plugin.c",
            *flags,
            "-lm",
            "-o",
            output,
        )
        return output

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(build, commands))


def run_host(folder, flags, plugins):
    host = folder / "host"
    run(
        "cc",
        "-std=c99",
        *flags,
        ABI / "host.c",
        pins.LIBDLOP,
        f"-Wl,-rpath,{pins.LIBDLOP.parent}",
        "-o",
        host,
    )
    return run(host, *plugins).splitlines()


def test_every_compiler_standard_and_runtime_in_one_host(tmp_path):
    commands, expected = {}, []
    for compiler, c, cxx in ("gcc", ["gcc"], ["g++"]), ("clang", clang(), clang("clang++")):
        commands[f"{compiler}_c99"] = [*c, "-std=c99"], headers(TODAY)
        expected.append(expected_line(f"{compiler}_c99", f"{compiler} C99"))
        for standard, date in (17, 201703), (20, 202002):
            for size, runtime in RUNTIMES.items():
                name = f"{compiler}_cxx{standard}_{size}"
                commands[name] = [*cxx, f"-std=c++{standard}", "-xc++"], headers(TODAY) + runtime
                expected.append(expected_line(name, f"{compiler} {date} {size}"))
    assert run_host(tmp_path, headers(TODAY), build_plugins(tmp_path, commands)) == expected


def test_older_and_newer_plugins_in_older_and_newer_hosts(tmp_path):
    versions = {f"abi_{release.name}": headers(release) for release in RELEASES}
    versions["longer"] = [*headers(longer_headers(tmp_path)), "-Wno-missing-field-initializers"]
    flags = versions | {"shorter": [*headers(TODAY), "-DSHORTER"]}
    plugins = build_plugins(tmp_path, {name: (["gcc", "-std=c99"], flags[name]) for name in flags})
    assert "abi_1" in versions
    for host_flags in versions.values():
        assert run_host(tmp_path, host_flags, plugins) == [expected_line(name, "gcc C99") for name in flags]


def test_a_plugin_in_rust(tmp_path):
    source, plugin = ROOT / "examples/rust/cumsum.rs", tmp_path / "cumsum.so"
    run(tool("rustfmt"), "--check", source)
    run(
        tool("rustc"), "--edition", "2021", "-O", "--crate-type", "cdylib", "-Dwarnings", source, "-o", plugin
    )
    assert run("nm", "-D", "--defined-only", "--just-symbols", plugin).split() == ["dlop_plugin_entry"]
    cumsum = dlop.library.load(plugin).cumsum
    x = np.arange(24, dtype="f").reshape(2, 3, 4).T
    assert np.array_equal(cumsum(x), x.cumsum(-1))
    assert np.array_equal(cumsum.vjp(x, x), x[..., ::-1].cumsum(-1)[..., ::-1])
    assert cumsum(np.ones((3, 0), "f")).shape == (3, 0)
