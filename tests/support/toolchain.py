"""Runs compilers on the plugin headers directly, as an author with a build of their own would."""

import functools
import shutil
import subprocess
from pathlib import Path

import pytest

import dlop

ROOT = Path(__file__).resolve().parents[2]
PLUGINS = ROOT / "tests/plugins"
SUPPORT = ROOT / "tests/support"
NATIVE = ROOT / "build/native"
INCLUDE = f"-I{Path(dlop.__file__).parent / 'include'}"
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]

needs_toolkit = pytest.mark.skipif(not shutil.which("nvcc"), reason="no CUDA Toolkit")


def source_of(name):
    (source,) = [*ROOT.glob(f"examples/{name}"), *ROOT.glob(f"tests/plugins/{name}.*")]
    return source


def run(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(source, output, *flags):
    compiler = ["cc", "-std=c99"] if source.suffix == ".c" else ["c++", "-std=c++17"]
    run(*compiler, "-shared", "-fPIC", *WARNINGS, INCLUDE, source, *flags, "-o", output)
    return output


@functools.cache
def tool(name):
    """A compiler of tests/environment.yml."""
    run(ROOT / "scripts/env", "--tools", "true")
    return ROOT / "build/tools/bin" / name


def clang(driver="clang"):
    return [tool(f"{driver}-23"), "--target=x86_64-linux-gnu", "--sysroot=/"]
