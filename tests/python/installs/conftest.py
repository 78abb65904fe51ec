import pytest
from installs.venvs import Venv


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return Venv(tmp_path_factory.mktemp("builder")).build_dlop()
