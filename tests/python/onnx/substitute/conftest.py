import pytest


@pytest.fixture(scope="session")
def llm(plugin):
    return plugin("llm")
