"""What a row function may say, against the same text run by NumPy, and what it may not."""

import re

import numpy as np
import pytest
from rowwise_tools import FLOATS, as_tuple, by_numpy, check, define, one_plugin

import dlop

TAKES = "x: T[..., D], w: T[D], n: i64[...], keep: bool[..., D], k: int = 3"
PRELUDE = """
def straight(x, grad):
    return 3 * grad
@dlop.elementwise(vjp=straight)
def snapped(x):
    return round(x)
@dlop.elementwise
def leaky(x):
    return x if x > 0 else 0.1 * x
@dlop.elementwise
def stairs(x):
    return (x > 0) + (x > 1)
@dlop.elementwise
def gated(x, on: bool):
    return x if on else 1.0
def passed(x, grad, step=1.0):
    return grad
@dlop.elementwise(vjp=passed)
def stepped(x, step=1.0):
    return round(x / step) * step
def centred(v):
    return v - v.mean()
"""
PART = "r = 2 * len(w); return np.concatenate([x[:r:2] * w, x[1:r:2], x[r:]])"
# What each gives, and its statements.
ACCEPTED = [
    ("T[...]", "return sum(x) + max(x) - min(w) + np.amax(x * w) + x.std(ddof=1) + x @ w + x.dot(x)"),
    ("T[..., D]", "return x / np.linalg.norm(x) + x.mean(axis=-1, keepdims=True) / x.size + x.shape[-1]"),
    ("T[..., D]", "return np.where(keep & ~(x > 1) | (w < -1), np.square(x), np.sign(x)) + keep"),
    ("T[..., D]", "return x.clip(max=0.5) + np.clip(w, -1, None) + np.minimum(x, w) + np.arctan2(x, w)"),
    ("T[..., D]", "if keep.all() or not np.any(x > 1.5): return w; return x"),
    ("T[..., D]", "y = x * 2; y += w; y /= y.max(); return y"),
    ("T[..., D]", "y = x.astype(np.float64); y *= w; return np.flip(y) + np.zeros_like(x) + np.ones(len(x))"),
    ("T[..., D]", "return centred(centred(x) * w) + np.arange(1, len(x) + 1, dtype=x.dtype)"),
    ("T[..., D / 2]", "a, b = np.split(x * w, 2); return a * b + x[..., 1::2]"),
    ("T[..., D - k]", "return x[k:] - x[:-k] * w[-1 : k - 1 : -1]"),
    ("T[..., D + 2]", "return np.concatenate(([x[0]], x * w, np.array([x[n]])))"),
    ("T[..., 2]", "return np.array([x[: 10 * len(x)].sum(), x[5:2].sum()])"),
    ("T[...]", "return x[n + 100] if n < -50 else (x * w)[::-1][n] * len(x)"),
    ("T[...]", "return 1.0 if n + 7 < len(x) and x[n + 7] > 0 else x[n % 2]"),
    ("summed T[D]", "return x * x * w"),
    ("summed T[]", "return np.exp(x).sum() * n"),
    ("T[..., D]", "e = np.exp(x); a = e[1:].sum(); b = (e * a).sum(); return e / b"),
    ("T[..., D]", "y = x * 2; z = y.copy(); z += w; return y * z * sum([x > 0, w > 0])"),
    ("T[...]", "return np.where(True, x[0], x).sum() + (keep | True).sum() + keep @ keep"),
    ("T[..., D]", "return np.full_like(keep, 3) * x + np.full_like(np.arange(len(x)), 2.5 * x[0])"),
    ("T[..., D]", "return np.full_like(keep, 0.5, dtype=float) + np.full_like(keep.astype(float), x[0])"),
    ("T[..., D]", "b = w if n > 0 else 1.0; return (x + b) / np.mean(b) + np.sum(x * b) + np.any(b > 0)"),
]
REFUSED = [
    ("if x > 0: return x; return w", "a row is neither true nor false", "if x > 0"),
    ("return np.sort(x)", "cannot call np.sort", "np.sort"),
    ("return x / D", r"'D' is not defined yet; for a size of the signature, take a row's len\(\)", "D"),
    ("return x / E", "'E' is not defined yet\n", "E"),
    ("return x * np.ma.sum(x)", "cannot call np.ma.sum; use np.sum", "ma"),
    ("return x.cumsum()", "a row has the methods", "cumsum"),
    ("return x.T", "a row has 'size' and 'shape' here", "x.T"),
    ("return x[keep]", "an index must be one integer", "keep"),
    (
        "y = x[:n]; return x + y.sum()",
        "a length or a bound may depend only on lengths and attributes",
        "x[:n]",
    ),
    ("y = x[1:] + w; return x + y.sum()", "it combines rows of 47 and 48 elements, when D = 48", "x[1:] + w"),
    ("y = x[::2]; return y", "'y' must have 48 elements, as its signature says; got 24", "x[::2]"),
    ("return x.sum()", "'y' must be a row, as its signature says; got a scalar", "sum"),
    ("return x, x", r"it must return 1 value\(s\)", "x, x"),
    ("return x + x.sum(axis=1)", "'axis' must be 0, -1 or None", "axis"),
    ("return x + np.sum(x, out=w)", "np.sum: got an unexpected keyword argument 'out'", "out"),
    ("x += 1; return x", r"in NumPy this would change an argument", "+="),
    ("y = x * 2; z = y; z += 1; return y", r"in NumPy this would change", "+="),
    ("x[0] = 1; return x", "only a local variable can be assigned", "x[0]"),
    ("return x.astype(np.float16)", "a dtype must be float", "float16"),
    ("return x * (keep + keep)", "NumPy's sum of two conditions", "keep + keep"),
    ("return x * ((x[0] > 0) + (x[1] > 0))", "NumPy's sum of two conditions", "x[0]"),
    ("y = x * 2; both = y, w; y += 1; return both[0]", "in NumPy this would change", "+="),
    ("b = w if n > 0 else 1.0; return x / np.sum(2 * b)", "a row on one branch and a scalar on", "np.sum"),
    ("return x.astype((n + 1).dtype)", "a dtype must be float.*its dtype in the signature", "astype"),
    ("return x.astype(float, copy=False)", "astype takes only a dtype", "astype"),
    ("return x + np.finfo(x.dtype).eps", "cannot call np.finfo", "finfo"),
    ("return x * w[:, None]", "a row has one dimension, since", "None"),
    ("for each in x: pass; return x", "a loop must be over a range", "for each"),
    ("return x[::0]", "a step must not be 0", "::0"),
]


def text(name, gives, statements, takes=TAKES):
    lines = "".join(f"    {line}\n" for line in statements.split("; "))
    return f'@dlop.rowwise("{name}({takes}) -> (y: {gives}){FLOATS}")\ndef {name}(x, w, n, keep, k):\n{lines}'


def inputs():
    random = np.random.default_rng(0)
    return random.normal(size=(9, 8)), random.normal(size=8), np.arange(-4, 5), random.random((9, 8)) < 0.8


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    cases = [text(f"f{i}", *case) for i, case in enumerate(ACCEPTED)]
    cases += [
        text("calls", "T[..., D]", "return leaky(x * w) + snapped(x / x.max()) + math.erf(w)"),
        text("counts", "i16[...]", "return (x > 0).sum() * n + 40000 * (n == 4)"),
        text("far", "T[...]", "return x[k]"),
        text("floats", "T[...]", "return (stairs(x) * w).sum() + gated(x, k > 3).sum()"),
        text("rounds", "T[..., D]", "return stepped(x, k)", TAKES.replace("int = 3", "float = 0.5")),
        text("part", "T[..., D]", PART, TAKES.replace("w: T[D]", "w: T[R]")),
    ]
    functions = define(tmp_path_factory.mktemp("language"), PRELUDE + "".join(cases))
    names = [f"f{i}" for i in range(len(ACCEPTED))] + ["calls", "counts", "far", "floats", "rounds", "part"]
    return functions, one_plugin("language", [getattr(functions, name) for name in names])


@pytest.mark.parametrize("index", range(len(ACCEPTED)), ids=[case[1] for case in ACCEPTED])
def test_it_computes_what_numpy_does(made, index):
    functions, lib = made
    check(getattr(functions, f"f{index}"), lib[f"f{index}"], *inputs())


def test_elementwise_functions_apply_to_rows_with_their_own_derivatives(made):
    import torch

    x, w, *rest = inputs()
    a, b = (torch.tensor(each, requires_grad=True) for each in (x, w))
    scaled = a / a.amax(-1, keepdim=True)
    expected = (
        torch.nn.functional.leaky_relu(a * b, 0.1)
        + (scaled.round() - 3 * scaled).detach()
        + 3 * scaled
        + b.erf()
    )
    expected.backward(a.detach())
    op = made[1].calls
    np.testing.assert_allclose(op(x, w, *rest), expected.detach(), atol=1e-12)
    for ours, theirs in zip(op.vjp(x, w, *rest, x), (a.grad, b.grad), strict=False):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_an_elementwise_function_keeps_pythons_rules_and_gives_a_row(made):
    x, w, *rest = inputs()
    np.testing.assert_allclose(made[1].floats(x, w, *rest), (np.digitize(x, [0, 1]) * w).sum(-1) + 8)


def test_a_float_attribute_passes_to_a_function_with_its_own_derivative(made):
    x, *rest = inputs()
    np.testing.assert_array_equal(made[1].rounds(x, *rest), np.round(x * 2) / 2)
    np.testing.assert_array_equal(made[1].rounds.vjp(x, *rest, x)[0], x)


def test_one_row_may_say_how_much_of_another_is_used(made):
    functions, lib = made
    x, w, *rest = inputs()
    check(functions.part, lib.part, x, w[:3], *rest)
    with pytest.raises(dlop.ArgumentError, match="part: it combines rows of 4 and 5 elements"):
        lib.part(x, w[:5], *rest)


def test_an_integer_output_saturates(made):
    functions, lib = made
    (expected,) = by_numpy(functions.counts, lib.counts, *inputs())
    assert lib.counts(*inputs()).tolist() == np.minimum(expected, 32767).tolist()


def test_sizes_that_only_a_call_can_get_wrong_are_refused_there(made):
    _, lib = made
    x, w, n, keep = inputs()
    with pytest.raises(
        dlop.ArgumentError, match="far: an index is out of range: a row of 8 elements takes -8 to 7; got 8"
    ):
        lib.far(x, w, n, keep, k=8)
    with pytest.raises(dlop.ArgumentError, match="f8: "):
        lib.f8(x[:, :7], w[:7], n, keep[:, :7])
    assert as_tuple(lib.far(x, w, n, keep, k=-8))[0].tolist() == x[:, 0].tolist()


@pytest.mark.parametrize(("statements", "reason", "shown"), REFUSED)
def test_the_rest_is_refused_with_its_line(tmp_path, statements, reason, shown):
    with pytest.raises(dlop.Error, match=rf"functions.py:\d+: in f: .*{reason}") as caught:
        define(tmp_path, text("f", "T[..., D]", statements))
    number = int(re.search(r"functions.py:(\d+)", str(caught.value))[1])
    assert shown in (tmp_path / "functions.py").read_text().splitlines()[number - 1]


@pytest.mark.parametrize(
    ("takes", "gives", "reason"),
    [
        (TAKES.replace("w:", "v:"), "T[..., D]", r"it must take \(x, v, n, keep, k\), as its signature says"),
        (TAKES.replace("w: T[D]", "w: T[D, D]"), "T[..., D]", "'w' must be a plain row or scalar"),
        (TAKES.replace("w: T[D]", "w: T[D]?"), "T[..., D]", "'w' must be a plain row or scalar"),
        (
            TAKES.replace("w: T[D]", "w: T[E]"),
            "T[..., D]",
            "it combines rows of 48 and 96 elements, when D = 48 and E = 96",
        ),
        (TAKES.replace("int = 3", "str"), "T[..., D]", "'k' must be a float, an int or a bool"),
        (TAKES.replace("w:", "grad_x:"), "T[..., D]", "in f: 'grad_x' needs another name"),
        (TAKES.replace("k:", "grad_y:"), "T[..., D]", "in f: 'grad_y' needs another name"),
        (TAKES, "T[D]", "'y' must have '...', as an input has, or be summed"),
        (TAKES, "c64[..., D]", "'y' must take only f16"),
        (TAKES.replace("w: T", "w: U"), "T[..., D]", r"Choose some, as in 'where U: f32 \| bf16'"),
    ],
)
def test_a_signature_that_does_not_fit_is_refused(tmp_path, takes, gives, reason):
    with pytest.raises(dlop.Error, match=reason):
        define(tmp_path, text("f", gives, "return x * w", takes))


def test_the_decorator_needs_its_signature():
    with pytest.raises(dlop.ArgumentError, match="rowwise: 'signature' must be a string"):
        dlop.rowwise(inputs)
