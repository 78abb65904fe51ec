"""Pythons, compilers and frameworks besides those of scripts/env, installed under build/stacks."""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from installs.outside import BUILD, run
from toolchain import ROOT


@dataclass(frozen=True)
class Stack:
    folder: Path

    @property
    def tools(self):
        return self.folder / "tools/bin"

    @property
    def python(self):
        return self.folder / "venv/bin/python"

    @property
    def packages(self):
        (folder,) = self.folder.glob("venv/lib/python*/site-packages")
        return folder

    @property
    def runtime(self):
        """For LD_LIBRARY_PATH: the C++ runtime that a system with this stack's compiler would have."""
        return self.folder / "runtime"


@functools.cache
def stack(name):
    """The packages of pyproject.toml's group `name`, over the tools of NAME.yml here, if there is one.

    Each is brought up to the newest release that those files allow.
    """
    made, tools = Stack(BUILD / "stacks" / name), ROOT / f"tests/support/stacks/{name}.yml"
    python = sys.executable
    if tools.exists():
        run(sys.executable, ROOT / "scripts/install_native.py", tools, made.tools.parent, cwd=ROOT)
        python = made.tools / "python"
        made.runtime.mkdir(exist_ok=True)
        run("ln", "-sf", "../tools/lib/libstdc++.so.6", "../tools/lib/libgcc_s.so.1", ".", cwd=made.runtime)
    uv = BUILD / "venv/bin/uv"
    run(uv, "venv", "--allow-existing", "--python", python, made.folder / "venv", cwd=ROOT)
    run(uv, "pip", "install", "--upgrade", "--python", made.python, "--group", name, cwd=ROOT)
    return made


def assert_tests_pass(on, package, paths, *options):
    """`package` is the folder that has a build of dlop for that stack's Python.

    Each path has a process of its own, so that a crash in one framework hides no failure in another.
    """
    command = [on.python, "-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", *options]
    settings = {"PATH": os.environ["PATH"], "PYTHONPATH": package, "LD_LIBRARY_PATH": on.runtime}
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(run, *command, path, cwd=ROOT, **settings) for path in paths]
    for each in runs:
        print(each.exception() or each.result())
    assert [path for path, each in zip(paths, runs, strict=True) if each.exception()] == []
