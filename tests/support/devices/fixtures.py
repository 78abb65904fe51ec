"""`device` runs a test on the CPU, the simulated device and a GPU; `runtime` on the last two."""

import collections
import functools
import os
from types import SimpleNamespace

import pytest
from toolchain import source_of


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def _finished_on_the_gpu(request):
    """A kernel's fault shows at the next wait, which must not be in another test."""
    yield
    if request.node.get_closest_marker("gpu"):
        import torch

        torch.cuda.synchronize()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("DLOP_REQUIRE_GPU"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}, and DLOP_REQUIRE_GPU is set"
    return report


def pytest_itemcollected(item):
    params = getattr(item, "callspec", SimpleNamespace(params={})).params
    where = params.get("device") or params.get("runtime")
    if where == "simulated" and item.get_closest_marker("slow_to_simulate"):
        item.add_marker("full")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks what stands for each GPU test: the same on the simulated device, or else on the CPU."""
    functions = collections.defaultdict(list)
    for item in items:
        functions[item.nodeid.partition("[")[0]].append(item)
    for variants in functions.values():
        others = [item for item in variants if not item.get_closest_marker("gpu")]
        if len(others) < len(variants):
            for item in [item for item in others if "simulated" in item.name] or others:
                item.add_marker("rehearsal")


@functools.cache
def runtime_of(name):
    from devices import runtimes

    runtime = runtimes.Simulated() if name == "simulated" else runtimes.Cuda()
    runtime.plugin = functools.cache(lambda plugin: runtime.compile(source_of(plugin)))
    return runtime


ACCELERATORS = ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module", params=["cpu", *ACCELERATORS])
def device(request, plugin):
    """Its `plugin`, `library` and `helpers` take the CPU's arrays, and run on copies on the device."""
    from helper_requests import Helpers

    from devices.mirror import MirroredHelpers, MirroredLibrary

    if request.param == "cpu":
        return SimpleNamespace(
            name="cpu",
            plugin=plugin,
            library=lambda loaded: loaded,
            helpers=lambda: Helpers(plugin("helpers")),
        )
    runtime = runtime_of(request.param)
    return SimpleNamespace(
        name=request.param,
        plugin=lambda name: MirroredLibrary(runtime, runtime.plugin(name)),
        library=functools.partial(MirroredLibrary, runtime),
        helpers=lambda: MirroredHelpers(runtime, runtime.plugin("helpers")),
    )


def _watched(name):
    runtime = runtime_of(name)
    yield runtime
    runtime.synchronize()
    assert runtime.faults() == []


@pytest.fixture(params=ACCELERATORS)
def runtime(request):
    yield from _watched(request.param)


@pytest.fixture
def simulated():
    yield from _watched("simulated")
