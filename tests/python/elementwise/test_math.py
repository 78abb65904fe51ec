"""Each function, on each path that this CPU can run: accuracy, special values and slopes."""

import itertools
import re
import subprocess

import numpy as np
import pytest
import scipy.special
from elementwise_tools import EXPRESSIONS, SPECIAL, by_numpy, by_torch, math_functions, one_plugin

PATHS = {
    "widest": "",
    "avx2": "#define DLOP_NO_AVX512",
    "portable": "#define DLOP_PORTABLE",
}


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    return math_functions(tmp_path_factory.mktemp("math"))


@pytest.fixture(scope="module", params=["widest", "portable", pytest.param("avx2", marks=pytest.mark.full)])
def library(request, functions):
    return one_plugin(f"math_{request.param}", [functions.chosen], PATHS[request.param])


def which(name):
    return list(EXPRESSIONS).index(name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values_are_those_of_scalar_code(library, functions, dtype):
    x, y = np.array(list(itertools.product(SPECIAL, SPECIAL)), dtype).T
    for name in EXPRESSIONS:
        expected = by_numpy(getattr(functions, name), x, y)
        if name == "root":
            expected[x == -np.inf] = np.inf  # as Python's; NumPy takes a square root
            expected[x == 0] = 0
        tiny = np.finfo(dtype).tiny
        ours = library.chosen(x, y, which(name))
        np.testing.assert_allclose(ours, expected, rtol=8 * np.finfo(dtype).eps, atol=tiny, err_msg=name)
        zero = (ours == 0) & (expected == 0)
        np.testing.assert_array_equal(np.signbit(ours[zero]), np.signbit(expected[zero]), err_msg=name)


def test_slopes(library, functions):
    rng = np.random.default_rng(0)
    x, y, grad = rng.uniform(-2, 2, (3, 60))
    for name in EXPRESSIONS.keys() - {"quotient"}:
        function = getattr(functions, name)
        inside = np.isfinite(by_numpy(function, x, y))
        assert inside.sum() > 10
        arrays = x[inside], y[inside], grad[inside]
        ours = library.chosen.vjp(*arrays, which=which(name))
        np.testing.assert_allclose(ours, by_torch(function, *arrays), rtol=1e-11, atol=1e-14, err_msg=name)


def test_slopes_at_corners(library):
    def slopes(name, x, y):
        return [each.item() for each in library.chosen.vjp(*np.array([[x], [y], [1.0]]), which=which(name))]

    assert slopes("fabs", 0, 1) == slopes("pow", 0, 2) == slopes("pow", 0, 0) == [0, 0]
    assert slopes("hypot", 0, 0) == slopes("atan2", 0, 0) == slopes("quotient", 7, 2) == [0, 0]
    assert slopes("smaller", 1, 1) == slopes("larger", 1, 1) == [0.5, 0.5]
    assert slopes("modulo", -4, 2) == [1, 2]


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf"])
@pytest.mark.parametrize(("dtype", "bits"), [(np.float32, np.uint32), (np.float64, np.uint64)])
def test_the_error_is_within_four_ulps(library, name, dtype, bits):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, np.iinfo(bits).max, 20_000, dtype=bits).view(dtype)
    x = np.concatenate([anywhere, *(rng.uniform(-most, most, 20_000).astype(dtype) for most in (2, 6, 100))])
    with np.errstate(all="ignore"):
        # SciPy has no erf in extended precision.
        exact = (
            scipy.special.erf(x.astype(np.float64)) if name == "erf" else getattr(np, name)(np.longdouble(x))
        )
        finite = np.isfinite(exact.astype(dtype))
        ulps = np.abs(library.chosen(x, x, which(name)) - exact) / np.spacing(np.abs(exact.astype(dtype)))
    assert ulps[finite].max() <= 4


def test_a_result_does_not_depend_on_its_position(library):
    x = np.random.default_rng(0).normal(size=100).astype(np.float32)
    whole = library.chosen(x, x, which("erf"))
    for begin, end in [(0, 1), (3, 20), (17, 100)]:
        np.testing.assert_array_equal(
            library.chosen(x[begin:end], x[begin:end], which("erf")), whole[begin:end]
        )


def test_it_needs_only_an_old_c_library(library):
    listing = subprocess.check_output(["objdump", "-pt", library.__file__], text=True)
    assert "libmvec" not in listing
    assert "simd6detail3Isa" not in listing
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", listing))) <= 29  # this system's own `pow`


def test_the_loops_are_vector_code(plugin):
    listing = subprocess.check_output(["objdump", "-dC", plugin("relu3").__file__], text=True)
    for isa, register in [("portable", "xmm"), ("avx2", "ymm"), ("avx512", "zmm")]:
        loops = re.findall(rf"^\w+ <dlop::detail::{isa}::Loop<.*?\n\n", listing, re.MULTILINE | re.DOTALL)
        assert len(loops) == 4
        for loop in loops:
            assert re.search(rf"mulp[sd] .*%{register}", loop)
            assert not re.search(r"(mul|div|comi)s[sd] ", loop)
