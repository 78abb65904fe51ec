"""What a scalar function may say, and the errors for what it may not."""

import math
import textwrap

import numpy as np
import pytest
from elementwise_tools import define, one_plugin

import dlop

SLOPE = np.float32(0.25)


@dlop.elementwise
def clamp(x, low=-1.0, high=1.0):
    return min(max(x, low), high)


def split(x):
    whole = math.floor(x)
    return whole, x - whole


def power(x, n):
    return 1 if n == 0 else x * power(x, n - 1)


@dlop.elementwise
def calls(x):
    whole, part = split(x)
    return clamp(whole, high=2) + power(part, 3) + math.log(abs(x) + 1, 2) + math.hypot(x, 3, whole)


@dlop.elementwise
def loops(x):
    total: float = 0
    for i in range(1, 8, 2):
        for j in range(i):
            if j % 2 == 0 and x > j:
                total += x / math.sqrt(i)
        if total > 5:
            return -i
    return total


@dlop.elementwise
def logic(x):
    inside = -1 < x <= 1
    if x > 2:
        inside = True
    elif x < -2:
        pass
    else:
        x *= SLOPE
    return (inside or x < -2.5) + 2 * (not inside and x) + (round(x) or math.pi) + int(x) + math.degrees(x)


@dlop.elementwise
def awkward_names(double, result, NAN=2):
    """Quotes " and ??/ and \\ and */ and é stay text.");
    #error
    """
    new, errno, M_PI, θ, _ = double + 1, result * NAN, double - -result, double / -2, -(-result)  # noqa: B002
    return new * errno - (M_PI - θ) / (_ * 2 + 0.1)


@dlop.elementwise
def constants(x):
    return math.inf if x > 2 else -math.inf if x < -2 else math.nan if x == 0 else 2**70 + 7 // 2 + 1e-300 * x


def straight_through(x, grad, step=1.0):
    return grad if abs(x) <= 2 * step else 0.0


@dlop.elementwise(vjp=straight_through)
def quantize(x, step=1.0):
    return round(x / step) * step


def pair_vjp(a, b, grad_sum, grad_product):
    return 10 * grad_sum, 100 * grad_product


@dlop.elementwise(vjp=pair_vjp)
def pair(a, b):
    return a + b, a * b


@dlop.elementwise
def caller(x):
    total = x * quantize(3 * x, 0.5) + quantize(1.2)
    if x > 0:
        first, second = pair(b=x, a=math.sqrt(x))
        total += first + 2 * second
    return total


def scaled_by(factor):
    @dlop.elementwise
    def scaled(x):
        return factor * x

    return scaled


FUNCTIONS = [calls, loops, logic, awkward_names, constants, quantize, caller, scaled_by(3)]


@pytest.fixture(scope="module")
def library():
    return one_plugin("language", FUNCTIONS)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_it_means_what_python_does(library, function, monkeypatch):
    for called in (clamp, quantize, pair):
        monkeypatch.setitem(globals(), called.__name__, called.__wrapped__)
    monkeypatch.setitem(globals(), "SLOPE", float(SLOPE))
    arrays = [np.arange(-40, 41) / 8] * (2 if function is awkward_names else 1)
    expected = [function.__wrapped__(*point) for point in np.transpose(arrays).tolist()]
    np.testing.assert_allclose(library[function.__name__](*arrays), expected, rtol=1e-14)


def test_a_docstring_stays_text(library):
    assert library.awkward_names.__doc__.endswith(
        'Quotes " and ??/ and \\ and */ and é stay text.");\n#error'
    )


def test_an_author_may_supply_the_derivative(library):
    x = np.array([-3, -0.3, 0.9, 1.2])
    np.testing.assert_array_equal(library.quantize.vjp(x, x, step=0.5), [0, -0.3, 0.9, 0])


def test_the_cpp_is_readable(tmp_path):
    text = """
        @dlop.elementwise
        def relu3(x: float) -> float:
            cube = x**3
            if x < 0:
                return 0.0
            elif x < 1:
                return cube / 3
            return x - 1 / 2
    """
    assert define(tmp_path, textwrap.dedent(text)).relu3.source == textwrap.dedent("""\
        #include <dlop/elementwise.hpp>

        constexpr auto function = [](auto x_0) {
          const auto cube_0 = dlop::pow(x_0, 3);
          return dlop::where(x_0 < 0, 0.0, dlop::where(x_0 < 1, cube_0 / 3, x_0 - 0.5));
        };

        DLOP_LIBRARY(relu3, lib) {
          dlop::elementwise<function>(lib, "relu3(x) -> (result)");
        }
    """)


def test_an_error_points_at_its_place(tmp_path):
    with pytest.raises(dlop.Error) as caught:
        define(tmp_path, "@dlop.elementwise\ndef f(x):\n    é = 1\n    return é + print(x)\n")
    assert str(caught.value) == (
        f"{tmp_path}/functions.py:6: in f: cannot call print; use the functions that the manual lists, or "
        "your own\n    return é + print(x)\n               ^^^^^^^^"
    )


@pytest.mark.parametrize(
    ("body", "line", "reason"),
    [
        ("while x > 1:\n    x /= 2\nreturn x", 1, "'while' is not supported"),
        ("for i in range(3):\n    break\nreturn x", 2, "'break' is not supported"),
        ("for i in range(x):\n    pass\nreturn x", 1, "a range needs one to three constant ints"),
        ("for i in (1, 2):\n    pass\nreturn x", 1, "a loop must be over a range"),
        ("return [x][0]", 1, "indexing is not supported"),
        ("return x << 1", 1, "this operator is not supported"),
        ("return x is None", 1, "expected a number; got NoneType"),
        ("return x + 'a'", 1, "expected a number; got str"),
        ("return x + 1j", 1, "expected a number; got complex"),
        ("return x + (1, 2)", 1, "expected a number; got a tuple"),
        ("return x.real", 1, "'x' is a number"),
        ("return math.gamma(x)", 1, "cannot call math.gamma"),
        ("return x - x.mean()", 1, "cannot call x.mean; .* write a row function with dlop.rowwise"),
        ("return sum(x)", 1, "cannot call sum; .* write a row function with dlop.rowwise"),
        ("return (2 * x).exp()", 1, r"cannot call \(2 \* x\).exp; use np.exp"),
        ("return x.erf()", 1, "cannot call x.erf; use math.erf"),
        ("return math.nothing(x)", 1, "module 'math' has no attribute 'nothing'"),
        ("return math.exp(x, x)", 1, r"exp takes 1 argument\(s\) here; got 2"),
        ("return max(x, 1, key=1)", 1, "max takes no keywords"),
        ("return x + missing", 1, "'missing' is not defined yet"),
        ("return x + 1 / 0", 1, "this constant cannot be computed: division by zero"),
        ("return x + 9**9**9", 1, "this constant cannot be computed"),
        ("if x > 0:\n    y = 1\nreturn y", 3, "'y' is not assigned on every path"),
        ("if x > 0:\n    return x", 1, "the function can end without returning a value"),
        ("if x > 0:\n    return x, x\nreturn x", 3, "every branch must give the same number of values"),
        ("a, b = x\nreturn a", 1, "expected 2 values to unpack"),
        ("math.pi = x\nreturn x", 1, "only a local variable can be assigned"),
        ("print(x)\nreturn x", 1, "a statement with no result is not supported"),
        ("return", 1, "'return' needs a value"),
    ],
)
def test_errors_in_the_body(tmp_path, body, line, reason):
    with pytest.raises(dlop.Error, match=rf"functions.py:{line + 4}: in f: {reason}"):
        define(tmp_path, f"@dlop.elementwise\ndef f(x):\n{textwrap.indent(body, '    ')}\n")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("def f(): return 1", "it needs an input"),
        ("def f(*xs): return 1", r"cannot take \*args"),
        ("def f(x: str): return 1", "'x' must be a float, an int or a bool; got str"),
        ("def f(n: int, x): return 1", "the input 'x' must come before the attributes"),
        ("def f(x, out): return 1", "not 'out' or 'key'"),
        ("def f(x, grad_x): return 1", "'grad_x' is kept for the gradient of 'x'"),
        ("def f(x, n: int = 0.5): return 1", "the default of 'n' must be a number of type int"),
        ("def f(x, a=None): return 1", "expected a number; got NoneType"),
        ("def f(x): return f(x)", "nest"),
        ("def f(x): return (x,) * 2", "got a tuple"),
        ("def f(self, x): return x", r"a method needs its object, as in dlop.elementwise\(self.method\)"),
        ("f = lambda x: x", "cannot read the source of <lambda>"),
        ("f = math.exp", "'function' must be a Python function; got builtin_function_or_method"),
        ("f = 'f(x: f32[...]) -> (y: f32[...])'", "got str. It takes no signature"),
        ("def g(x, y=1): return x\ndef f(x): return g(x, z=1)", "g: got an unexpected keyword argument 'z'"),
        ("def g(x): return x\nf = dlop.elementwise(g, vjp=g)", r"a vjp must take \(x, grad\) and return 1"),
    ],
)
def test_errors_in_the_definition(tmp_path, text, reason):
    with pytest.raises(dlop.Error, match=reason):
        define(tmp_path, f"{text}\ndlop.elementwise(f)\n")


def test_a_supplied_derivative_serves_callers_too(library):
    x = np.array([-3, -0.3, 0.9, 2.2])
    through_quantize = np.where(abs(3 * x) <= 1, 3 * x, 0) + np.round(3 * x / 0.5) * 0.5
    through_pair = np.where(x > 0, 10 / (2 * np.sqrt(abs(x))) + 100 * 2, 0)
    np.testing.assert_allclose(library.caller.vjp(x, np.ones(4)), through_quantize + through_pair)


def test_a_supplied_derivative_has_none_for_an_attribute():
    def varying_step(x):
        return quantize(1, step=x)

    with pytest.raises(
        dlop.Error, match="an attribute of a function with its own vjp must not depend on an input"
    ):
        dlop.elementwise(varying_step)
