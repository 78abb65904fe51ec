"""The vector functions against the C library's wider ones, on every instruction set that this CPU has."""

import itertools
import subprocess

import numpy as np
import pytest

EXACT = ["rint", "floor", "ceil", "trunc", "sqrt"]
ROUNDED = [
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sigmoid", "erf", "erfc", "cbrt"),
    *("tanh", "sinh", "cosh", "asinh", "acosh", "atanh", "sin", "cos", "tan", "asin", "acos", "atan"),
]
BOUNDS = dict.fromkeys([*EXACT, "fmod", "copysign"], 0.5) | dict.fromkeys(
    [*ROUNDED, "atan2", "hypot", "pow"], 4
)


@pytest.fixture(scope="module")
def errors(plugin):
    return plugin("simd_errors")


def arguments(dtype, seed):
    """All pairs of special values, any bits, and each scale around 0, 1 and the multiples of pi / 2."""
    rng, limits, count = np.random.default_rng(seed), np.finfo(dtype), 4096
    sizes = [
        0,
        limits.smallest_subnormal,
        limits.tiny,
        0.5,
        1,
        1.5,
        2,
        3,
        np.log(limits.max),
        limits.max,
        np.inf,
    ]
    special = [*sizes, *np.negative(sizes), np.nan, 7]
    anywhere = np.frombuffer(rng.bytes(count * limits.bits // 8), dtype)
    small = rng.uniform(-1, 1, count) * 2.0 ** rng.integers(-limits.nmant, 1, count)
    parts = [
        [pair[seed] for pair in itertools.product(special, special)],
        anywhere,
        *(rng.uniform(-most, most, 4 * count) for most in (1, 2.5, 7, 30, 110, 1100)),
        small,
        1 + small,
        np.pi / 2 * rng.integers(1, 2 ** rng.integers(2, 22, count)),
        rng.integers(-20, 20, count) / 2,
    ]
    return np.concatenate(parts, dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BOUNDS)
def test_chosen_arguments(errors, name, dtype):
    error, *at = errors.on_some(arguments(dtype, 0), arguments(dtype, 1), name)
    assert error <= BOUNDS[name], at


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_large_angles(errors, name):
    """Every f32 on both sides of the largest angle that is reduced in a vector."""
    x = np.arange(*np.float32([2**18, 2**20]).view(np.uint32), dtype=np.uint32).view(np.float32)
    error, at, _ = errors.on_some(x, x, name)
    assert error <= BOUNDS[name], at


def test_no_instruction_is_left_as_a_call(errors, plugin):
    for library in errors, plugin("rms_norm"), plugin("rows"):
        assert "simd6detail3Isa" not in subprocess.check_output(["nm", library.__file__], text=True)


@pytest.mark.parametrize("step", [4099, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", EXACT + ROUNDED)
def test_every_f32(errors, name, step):
    error, at, _ = errors.on_every(name, step)
    assert error <= BOUNDS[name], at
