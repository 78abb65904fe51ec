"""Each function, on each path that this CPU can run: accuracy, special values and slopes."""

import itertools
import re
import subprocess

import numpy as np
import pytest
import scipy.special
from elementwise_tools import by_numpy, by_torch, define, one_plugin

UNARY = [
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "ceil", "cos", "cosh", "erf", "erfc", "exp",
    "exp2", "expm1", "fabs", "floor", "log", "log10", "log1p", "log2", "sin", "sinh", "sqrt", "tan", "tanh",
    "trunc",
]  # fmt: skip
BINARY = ["atan2", "copysign", "fmod", "hypot", "pow"]
EXPRESSIONS = {name: f"math.{name}(x)" for name in UNARY} | {name: f"math.{name}(x, y)" for name in BINARY}
EXPRESSIONS |= {
    "cube": "x**3",
    "inverse_square": "x**-2",
    "root": "math.pow(x, 0.5)",
    "modulo": "x % y",
    "smaller": "min(x, y)",
    "larger": "max(x, y)",
    "classes": "math.isnan(x) * 1.0 + math.isinf(x) * 2.0 + math.isfinite(y) * 4.0",
    "comparisons": "(x < y) * 1.0 + (x >= y) * 2.0 + (x != y) * 4.0 + (not x > y) * 8.0",
    "unfused": "math.sqrt(x * x - y * y)",
    "quotient": "x // y",
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.1, -0.75, 2.0, -3.0, 1e-30, 100.0, -200.0, 1e10, np.inf, -np.inf, np.nan]
PATHS = {
    "widest": "",
    "portable": "#define DLOP_PORTABLE",
    "libm": "#define DLOP_PORTABLE\n#define DLOP_NO_LIBMVEC",
}


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    """A function for each expression, and an op that chooses among them, whose NaNs must not mix."""
    text = "".join(f"def {name}(x, y):\n    return {body}\n" for name, body in EXPRESSIONS.items())
    chosen = " else ".join(f"{name}(x, y) if which == {i}" for i, name in enumerate(EXPRESSIONS))
    text += f"@dlop.elementwise\ndef chosen(x, y, which: int):\n    return {chosen} else 0.0\n"
    return define(tmp_path_factory.mktemp("math"), text)


@pytest.fixture(scope="module", params=["widest", "portable", pytest.param("libm", marks=pytest.mark.full)])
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
        tiny = np.finfo(dtype).tiny
        ours = library.chosen(x, y, which(name))
        np.testing.assert_allclose(ours, expected, rtol=8 * np.finfo(dtype).eps, atol=tiny, err_msg=name)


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
    assert slopes("smaller", 1, 1) == slopes("larger", 1, 1) == [1, 0]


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


def test_the_loops_are_vector_code(plugin):
    listing = subprocess.check_output(["objdump", "-dC", plugin("relu3").__file__], text=True)
    for isa, register in [("portable", "xmm"), ("avx2", "ymm"), ("avx512", "zmm")]:
        loops = re.findall(rf"^\w+ <dlop::detail::{isa}::Loop<.*?\n\n", listing, re.MULTILINE | re.DOTALL)
        assert len(loops) == 4
        for loop in loops:
            assert re.search(rf"mulp[sd] .*%{register}", loop)
            assert not re.search(r"(mul|div|comi)s[sd] ", loop)
