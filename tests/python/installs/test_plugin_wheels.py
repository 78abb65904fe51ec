"""The wheel of a project from `dlop new`."""

import re

import pytest
from installs.outside import run
from installs.venvs import Venv, conda_python

pytestmark = pytest.mark.full


def build_wheel(project, user):
    """Gives the wheel, and all that its build has printed."""
    command = '"$0" wheel . --no-deps -v -w dist 2>&1'
    printed = run("bash", "-c", command, user.bin / "pip", cwd=project)
    (wheel,) = (project / "dist").iterdir()
    return wheel, printed


@pytest.fixture(scope="module")
def built(installed):
    project = installed.folder / "Mes Opérateurs"
    installed.run("dlop", "new", project)
    return project, *build_wheel(project, installed)


def test_it_is_manylinux_and_its_build_says_what_it_needs(built):
    _, wheel, printed = built
    assert re.fullmatch(r"mes_operateurs-0\.1\.0-py3-none-manylinux.*_x86_64\.whl", wheel.name)
    assert re.search(r"The wheel needs these versions of symbols: .*GLIBC_2", printed)


@pytest.mark.parametrize("python", ["3.11.*", "*"], ids=["oldest", "newest"])
def test_it_requires_dlop_and_serves_each_python(built, wheels, python, tmp_path):
    project, wheel, _ = built
    user = Venv(tmp_path, conda_python(python, tmp_path) / "bin/python")
    user.run("pip", "install", "numpy", "pytest")
    with pytest.raises(AssertionError, match="No matching distribution found for dlop-sdk"):
        user.run("pip", "install", "--no-index", wheel)
    user.run("pip", "install", "--no-index", "--find-links", wheels, wheel)
    assert "3 passed" in run(user.bin / "pytest", cwd=project)
    user.assert_gemm_relu_runs_tuned()


def test_a_build_says_why_its_wheel_is_not_manylinux(installed, tmp_path):
    installed.run("dlop", "new", tmp_path / "threaded")
    with (tmp_path / "threaded/CMakeLists.txt").open("a") as file:
        file.write("target_link_libraries(plugin PRIVATE -Wl,--no-as-needed gomp)\n")
    wheel, printed = build_wheel(tmp_path / "threaded", installed)
    assert wheel.name == "threaded-0.1.0-py3-none-linux_x86_64.whl"
    assert f"{wheel.name} is not a manylinux wheel: it links libgomp.so.1, which" in printed
