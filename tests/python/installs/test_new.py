import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from toolchain import ROOT, run

from dlop._cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_project_builds_and_passes_its_own_tests(monkeypatch):
    assert main(["new", "Mes Opérateurs"]) == 0
    monkeypatch.chdir("Mes Opérateurs")
    run("clang-format", "--dry-run", "--Werror", f"--style=file:{ROOT}/.clang-format", *Path("src").iterdir())
    run("ruff", "check", "--config", ROOT / "pyproject.toml", "--ignore", "I")
    run("cmake", "-B", "build", "-G", "Ninja", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror")
    run("cmake", "--build", "build")
    assert "dlop_check.plugin" in run("ctest", "--test-dir", "build", "--show-only")

    # What a wheel would hold.
    shutil.copytree("python", "site")
    run("cmake", "--install", "build", "--prefix", "site")
    monkeypatch.setenv("PYTHONPATH", "site")
    # Python looks in the current folder first, where the README's `dlop build` leaves a plugin.
    built = re.search(r"^dlop build src -o (\S+)", Path("README.md").read_text(), re.MULTILINE)[1]
    shutil.copy("build/mes_operateurs.so", built)
    assert "3 passed" in run(sys.executable, "-m", "pytest")
    script = re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1]
    assert run(sys.executable, "-c", script) == script.rpartition("# ")[2]


def test_a_build_that_finds_no_dlop_says_what_to_do():
    main(["new", "p"])
    command = ["cmake", "-S", "p", "-B", "build", "-G", "Ninja", "-DCMAKE_DISABLE_FIND_PACKAGE_dlop=ON"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert "Install it, and activate its Python environment" in done.stderr


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("my-ops", "my_ops"),
        ("a/b/Fast  Norm.v2/", "fast_norm_v2"),
        ("Crème brûlée", "creme_brulee"),
        ("Cre\N{COMBINING GRAVE ACCENT}me", "creme"),
        ("Straße", "strasse"),
        ("3d", "ops_3d"),
        ("lambda", "lambda_ops"),
        ("random", "random_ops"),
        ("dlop", "dlop_ops"),
        ("dlop-sdk", "dlop_sdk_ops"),
        ("_x_", "x"),
        ("算子", "my_ops"),
        ('$(x) "y";\n@NAME@', "x_y_name"),
        ("a" * 63 + " b" * 90, "a" * 63),
    ],
)
def test_the_folder_gives_the_name(given, name, capsys):
    assert main(["new", given]) == 0
    assert f"project {name}." in capsys.readouterr().out
    project = tomllib.loads(Path(given, "pyproject.toml").read_text())
    assert project["project"]["name"] == name
    assert f"DLOP_LIBRARY({name}, lib)" in Path(given, f"src/{name}.cpp").read_text()
    assert not any(re.search("@[A-Z]+@", path.read_text()) for path in Path(given).rglob("*.*"))


def test_the_project_requires_the_distribution_that_is_installed():
    main(["new", "p"])
    project = tomllib.loads(Path("p/pyproject.toml").read_text())
    assert project["project"]["dependencies"] == [f"dlop-sdk>={metadata.version('dlop-sdk')}"]
    # An isolated build would look for it in an index.
    assert "dlop" not in str(project["build-system"]["requires"])


def test_the_working_folder_serves_if_it_is_empty(tmp_path):
    before = tmp_path.stat().st_ino
    assert main(["new", "."]) == 0
    assert Path("CMakeLists.txt").exists() and tmp_path.stat().st_ino == before


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("p", "cannot start a project in 'p': it must be empty, and holds 'README.md'"),
        ("p/README.md", "cannot start a project in 'p/README.md': it is not a folder"),
        ("p/README.md/q", "Not a directory"),
    ],
)
def test_nothing_is_overwritten(given, message, capsys):
    Path("p").mkdir()
    Path("p/README.md").write_text("mine")
    assert main(["new", given]) == 1
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path("p").iterdir()} == {"README.md": "mine"}


@pytest.mark.parametrize("given", ["empty", "empty/new/p"])
def test_a_full_disk_leaves_nothing(given, monkeypatch, capsys):
    def write_text(path, text, encoding):
        path.write_bytes(text.encode(encoding))
        if path.suffix == ".cpp":
            raise OSError("No space left on device")

    Path("empty").mkdir()
    monkeypatch.setattr(Path, "write_text", write_text)
    assert main(["new", given]) == 1
    assert "No space left" in capsys.readouterr().err
    assert [*Path().rglob("*")] == [Path("empty")]
