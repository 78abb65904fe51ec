"""dlop/elementwise.hpp, as a C++ author uses and misuses it."""

import subprocess

import numpy as np
import pytest
from toolchain import INCLUDE, PLUGINS, WARNINGS, clang, run

import dlop

X = np.array([-2.0, 0.5, 3.0])


def check(library):
    np.testing.assert_allclose(library.series(X), X**3 * 11 / 6 - 2 * X)
    np.testing.assert_allclose(library.series.vjp(X, X, scale=5), X * (X**2 * 11 / 2 - 5))
    np.testing.assert_allclose(library.polar(X, X[::-1]), [np.hypot(X, X[::-1]), np.arctan2(X[::-1], X)])
    np.testing.assert_array_equal([library.sign(X), library.sign.vjp(X, X)], [[-1, 1, 1], [0, 0.5, 0]])


def test_loops_attributes_results_and_a_supplied_derivative(plugin):
    check(plugin("elementwise"))


@pytest.mark.full
@pytest.mark.parametrize("name", ["gcc", "clang"])
def test_other_compilers(tmp_path, name):
    built = tmp_path / "elementwise.so"
    compiler = ["g++", "-std=c++20", "-O0"] if name == "gcc" else [*clang("clang++"), "-std=c++17", "-O2"]
    run(*compiler, "-shared", "-fPIC", *WARNINGS, INCLUDE, PLUGINS / "elementwise.cpp", "-o", built)
    check(dlop._library.load_file(built, replace=True))


def source(function, signature="f(x)", arguments="f"):
    return (
        f"#define DLOP_PORTABLE\n#include <dlop/elementwise.hpp>\nconstexpr auto f = []{function};\n"
        f'DLOP_LIBRARY(misuse, lib) {{ dlop::elementwise<{arguments}>(lib, "{signature}"); }}\n'
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (source("(auto x) { return x < 0 ? x : -x; }"), "branches with dlop::where"),
        (source("(float x) { return x; }"), "takes its inputs as `auto` or dlop::Value"),
        (source("(auto x) { return x * dlop::exp(1); }"), "write_this_constant_as_a_number"),
        (source("(auto x) { return x; }", arguments="f, f"), "a vjp takes the inputs"),
    ],
    ids=["if", "float", "constant", "vjp"],
)
def test_a_mistake_is_named_by_the_compiler(text, message):
    command = ["c++", "-std=c++17", "-fsyntax-only", INCLUDE, "-x", "c++", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.full
@pytest.mark.parametrize("nodes", [16384, 16385])
def test_the_limit_on_nodes(nodes):
    # The other two nodes are x and the result's gradient.
    text = source(f"(auto x) {{ for (int i = 2; i < {nodes}; ++i) (void)-x; return x; }}")
    command = ["c++", "-std=c++17", "-fsyntax-only", INCLUDE, "-x", "c++", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert (done.returncode != 0) == ("has_too_many_steps" in done.stderr) == (nodes > 16384), done.stderr


def test_a_signature_must_fit_its_function(tmp_path):
    path = tmp_path / "misuse.cpp"
    path.write_text(source("(auto x, dlop::Attribute a) { return x * a; }", "f(x, a)"))
    with pytest.raises(dlop.Error, match=r"'f\(x, a\)' must name its function's 1 input\(s\), 1 attribute"):
        dlop.library.compile(path)
