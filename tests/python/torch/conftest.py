import functools
from pathlib import Path

import pytest
import torch

import dlop


@pytest.fixture(scope="session")
def ops(plugin):
    """`ops("basics")` is `torch.ops.basics`."""
    return functools.cache(lambda name: dlop.torch.register(plugin(name)))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def compiled():
    """torch.compile as one graph with dynamic shapes, which fails if it ever recompiles."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield functools.partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=True)


@pytest.fixture(scope="session")
def standard():
    return dlop.torch.register(dlop.library.load(Path(dlop.__file__).with_name("lib") / "dlop/ops.so"))


@pytest.fixture(params=["operator", "direct"])
def real(request, plugin, ops):
    """tests/plugins/real.cpp, in both ways to call it."""
    return ops("real") if request.param == "operator" else plugin("real")
