"""Makes row functions from text, and runs the undecorated function as their reference."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import elementwise_tools
import numpy as np

import dlop
import dlop._build.cache

FLOATS = " where T: f16 | bf16 | f32 | f64"
llm = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/llm/llm.py")))


def define(folder, text):
    return elementwise_tools.define(folder, f"import numpy as np\n{text}")


def one_plugin(name, functions):
    """Their bodies with no compiled loops, which builds at once. The host then interprets every pass."""
    bodies, statements = [], []
    for i, function in enumerate(functions):
        body = re.search(r"const DlopBody& body\(\).*?\n}\n", function.source, re.DOTALL)[0]
        body = re.sub(r" *dlop::detail::compiled_pass.*\n", "", re.sub(r"passes, \d+", "passes, 0", body))
        bodies.append(f"namespace f{i} {{{body}}}")
        statement = re.search(r"DLOP_LIBRARY.*?\{(.*)\}\n", function.source, re.DOTALL)[1]
        statements.append(f"{{ using namespace f{i}; {statement} }}")
    text = [
        "#include <dlop/plugin/body.h>",
        "#include <dlop/plugin/library.hpp>",
        *bodies,
        f"DLOP_LIBRARY({name}, lib) {{",
        *statements,
        "}",
    ]
    return dlop._library.load_file(
        dlop._build.cache.cached_plugin_from_text(name, "\n".join(text)), replace=True
    )


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def by_numpy(function, op, *arrays, **attributes):
    """A tuple of what the undecorated function gives for each entry of `...`."""
    form = op._forms[0]
    attributes = {each["name"]: each["default"] for each in form["attributes"]} | attributes
    ranks = [param["rank"] for param in form["inputs"]]
    batch = np.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in zip(arrays, ranks, strict=True)))
    whole = [
        np.broadcast_to(x, batch + x.shape[x.ndim - rank :]) for x, rank in zip(arrays, ranks, strict=True)
    ]
    with np.errstate(all="ignore"):
        rows = [
            as_tuple(function.__wrapped__(*(x[at] for x in whole), **attributes)) for at in np.ndindex(batch)
        ]
    results = [np.array(column, np.float64) for column in zip(*rows, strict=True)]
    return tuple(
        each.sum(0) if param["summed"] else each.reshape(batch + each.shape[1:])
        for each, param in zip(results, form["outputs"], strict=True)
    )


def check(function, op, *arrays, reference=None, **attributes):
    """Values against NumPy's, and the tangents and gradients against its differences, all in f64."""
    reference = reference or op
    expected = by_numpy(function, reference, *arrays, **attributes)
    for ours, theirs in zip(as_tuple(op(*arrays, **attributes)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-10)
    random = np.random.default_rng(0)
    grads = [random.normal(size=each.shape) for each in expected]
    found = as_tuple(op.vjp(*arrays, *grads, **attributes))
    for at, x in enumerate(arrays):
        if x.dtype.kind != "f":
            continue
        way = random.normal(size=x.shape)
        up, down = (
            by_numpy(function, reference, *arrays[:at], x + step * way, *arrays[at + 1 :], **attributes)
            for step in (1e-6, -1e-6)
        )
        slopes = [(a - b) / 2e-6 for a, b in zip(up, down, strict=True)]
        along = sum((g * slope).sum() for g, slope in zip(grads, slopes, strict=True))
        np.testing.assert_allclose((found[at] * way).sum(), along, rtol=1e-5, atol=1e-5)
        if op is reference:
            tangents = [way if i == at else None for i in range(len(arrays))]
            for ours, slope in zip(as_tuple(op.jvp(*arrays, *tangents, **attributes)), slopes, strict=True):
                np.testing.assert_allclose(ours, slope, rtol=1e-5, atol=1e-5)
