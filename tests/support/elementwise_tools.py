"""Makes scalar functions from text, and references that run the very same text one element at a time."""

import math
import re
import runpy
from types import SimpleNamespace

import numpy as np
import scipy.special
import torch

import dlop
import dlop._build.cache

MATH_NAMES = [name for name in dir(math) if callable(getattr(math, name)) and not name.startswith("_")]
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


def define(folder, text):
    path = folder / "functions.py"
    path.write_text(f"import math\nimport dlop\n{text}", encoding="utf-8")
    return SimpleNamespace(**runpy.run_path(str(path)))


def math_functions(folder):
    """A function for each expression, and an op that chooses among them, whose NaNs must not mix."""
    text = "".join(f"def {name}(x, y):\n    return {body}\n" for name, body in EXPRESSIONS.items())
    chosen = " else ".join(f"{name}(x, y) if which == {i}" for i, name in enumerate(EXPRESSIONS))
    text += f"@dlop.elementwise\ndef chosen(x, y, which: int):\n    return {chosen} else 0.0\n"
    return define(folder, text)


def one_plugin(name, functions, prelude=""):
    """Compiles the C++ of many functions at once, which is much quicker than one by one."""
    lambdas, statements = [], []
    for i, function in enumerate(functions):
        parts = re.fullmatch(r"#include .*?\n(.*)DLOP_LIBRARY.*?\{(.*)\}\n", function.source, re.DOTALL)
        lambdas.append(f"namespace f{i} {{{parts[1]}}}")
        statements.append(f"{{ using namespace f{i}; {parts[2]} }}")
    text = [
        prelude,
        "#include <dlop/elementwise.hpp>",
        *lambdas,
        f"DLOP_LIBRARY({name}, lib) {{",
        *statements,
        "}",
    ]
    plugin = dlop._build.cache.cached_plugin_from_text(name, "\n".join(text))
    return dlop._library.load_file(plugin, replace=True)


def _with_math(function, functions):
    module = SimpleNamespace(**{**vars(math), **functions})
    return type(function)(
        function.__code__, {**function.__globals__, "math": module}, closure=function.__closure__
    )


def by_numpy(function, *arrays):
    """NumPy's scalars give NaN and infinity where Python's raise."""
    table = {name: getattr(np, name) for name in MATH_NAMES if hasattr(np, name)}
    scalar = _with_math(function, table | {"erf": scipy.special.erf, "erfc": scipy.special.erfc})
    arrays = np.broadcast_arrays(*arrays)
    with np.errstate(all="ignore"):
        results = [scalar(*point) for point in zip(*(array.flat for array in arrays), strict=True)]
        return np.array(results, dtype=arrays[0].dtype).reshape(arrays[0].shape)


def _on_tensors(function):
    return lambda *values: function(*(torch.as_tensor(value, dtype=torch.float64) for value in values))


def by_torch(function, *arrays_then_grad):
    """Gradients from autograd, which sees only the branch that each element takes."""
    table = {name: getattr(torch, name) for name in MATH_NAMES if hasattr(torch, name)}
    table |= {"cbrt": lambda x: x.sign() * x.abs() ** (1 / 3), "fabs": torch.abs}
    scalar = _with_math(function, {name: _on_tensors(each) for name, each in table.items()})
    *inputs, grad = (
        torch.tensor(np.array(array, dtype=np.float64), requires_grad=True) for array in arrays_then_grad
    )
    columns = [tensor.reshape(-1).unbind() for tensor in torch.broadcast_tensors(*inputs, grad)]
    total = sum((g * scalar(*point) for *point, g in zip(*columns, strict=True)), 0 * grad.sum())
    return [each.numpy() for each in torch.autograd.grad(total, inputs, materialize_grads=True)]
