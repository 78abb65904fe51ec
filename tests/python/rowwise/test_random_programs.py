"""Random row functions against their NumPy originals, on the CPU and on each device."""

import functools

import numpy as np
import pytest
import torch
from devices.mirror import MirroredLibrary
from row_programs import program
from rowwise_tools import by_numpy, check, define, one_plugin

GROUP = 40


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    @functools.cache
    def load(group):
        seeds = range(group * GROUP, (group + 1) * GROUP)
        made = define(tmp_path_factory.mktemp("programs"), "".join(map(program, seeds)))
        functions = {seed: getattr(made, f"f{seed}") for seed in seeds}
        return functions, one_plugin(f"programs{group}", functions.values())

    return load


def inputs(seed, length, dtype=np.float64):
    random = np.random.default_rng(seed)
    shapes = (2, 3, length), (3, length), (length,), (2, 1)
    return [
        *(random.normal(size=shape).astype(dtype) for shape in shapes),
        random.integers(-length, length, (2, 3), np.int32),
    ]


@pytest.mark.parametrize("group", [0, 1, *(pytest.param(i, marks=pytest.mark.full) for i in range(2, 20))])
def test_values_and_derivatives(programs, group):
    functions, lib = programs(group)
    for seed, function in functions.items():
        check(function, lib[f"f{seed}"], *inputs(seed, [2, 5, 16, 37, 1100][seed % 5]), k=1 + seed % 3)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(i, marks=pytest.mark.full) for i in range(2, 12))])
def test_compiled_loops_agree_with_the_interpreter(programs, seed):
    functions, lib = programs(0)
    arrays = inputs(seed, 150, np.float32)
    results = functions[seed](*arrays)
    grads = functions[seed].vjp(*arrays, *results), lib[f"f{seed}"].vjp(*arrays, *results)
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-3)
    for ours, theirs in zip(results, by_numpy(functions[seed], lib[f"f{seed}"], *arrays), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(i, marks=pytest.mark.full) for i in range(6, GROUP))]
)
def test_on_a_device(programs, runtime, seed):
    functions, lib = programs(0)
    op = getattr(MirroredLibrary(runtime, lib), f"f{seed}")
    check(functions[seed], op, *inputs(seed, [7, 300, 1100][seed % 3]), reference=lib[f"f{seed}"])
