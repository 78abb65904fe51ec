import shutil
import sys

import pytest
from installs.outside import run
from installs.venvs import Venv
from toolchain import ROOT


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """The folder that scripts/wheel has filled."""
    folder = tmp_path_factory.mktemp("builder")
    options = "" if shutil.which("nvcc") else "-DDLOP_CUDA=OFF"
    run(ROOT / "scripts/wheel", "new wheels", cwd=folder, CMAKE_ARGS=options, PYTHON=sys.executable)
    return folder / "new wheels"


@pytest.fixture(scope="session")
def installed(wheels, tmp_path_factory):
    user = Venv(tmp_path_factory.mktemp("user"))
    user.install_dlop(wheels)
    return user
