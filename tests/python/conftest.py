import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers
from toolchain import source_of

import dlop

pytest_plugins = ["devices.fixtures"]

ROOT = Path(__file__).resolve().parents[2]
os.environ["DLOP_CACHE_DIR"] = str(ROOT / "build" / "cache")
# JAX would take most of a GPU's memory, which other libraries and processes share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Hypothesis also draws literals from whatever modules are imported, which would make a test's examples depend
# on the tests before it.
providers._get_local_constants = lambda: providers._local_constants
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long tests too")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session")
def plugin():
    """Compiles and loads examples/NAME or tests/plugins/NAME.*."""

    @functools.cache
    def load(name):
        return dlop.library.compile(source_of(name))

    return load


@pytest.fixture(scope="session")
def basics(plugin):
    return plugin("basics")


@pytest.fixture(scope="session")
def bindings(plugin):
    return plugin("bindings")
