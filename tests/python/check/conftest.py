import functools
import json
import subprocess
from types import SimpleNamespace

import pytest
from toolchain import INCLUDE, PLUGINS, run

from dlop._checking.program import PROGRAM
from dlop._cli import main


@pytest.fixture(scope="session")
def faulty(tmp_path_factory):
    """Builds tests/plugins/faulty/KIND.c with no version script, and gives its path."""
    folder = tmp_path_factory.mktemp("faulty")

    @functools.cache
    def build(kind):
        source = PLUGINS / "faulty" / f"{kind.replace('-', '_')}.c"
        run("cc", "-std=gnu11", "-O1", "-shared", "-fPIC", INCLUDE, source, "-o", folder / f"{kind}.so")
        return folder / f"{kind}.so"

    return build


@pytest.fixture
def dlop_command(capfd):
    def command(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return command


@pytest.fixture
def own(tmp_path):
    """Builds a plugin from C text, which may use faulty.h."""

    def build(code, *flags, name="own.so"):
        (tmp_path / "own.c").write_text(f'#include "{PLUGINS}/faulty/faulty.h"\n{code}\n')
        run(
            "cc", "-std=gnu11", "-shared", "-fPIC", INCLUDE, tmp_path / "own.c", *flags, "-o", tmp_path / name
        )
        return tmp_path / name

    return build


@pytest.fixture(scope="session")
def check():
    """Runs the native program, or the command for a reference, and gives its JSON report."""

    def report(*words, quick=True):
        needs_python = any(str(word).startswith("--reference") for word in words)
        program = ["dlop", "check"] if needs_python else [PROGRAM]
        done = subprocess.run(
            [*program, "--json", *["--quick"] * quick, *words], capture_output=True, text=True
        )
        assert done.stderr == ""
        result = json.loads(done.stdout, object_hook=lambda fields: SimpleNamespace(**fields))
        assert done.returncode == (0 if result.passed else 1)
        return result

    return report
