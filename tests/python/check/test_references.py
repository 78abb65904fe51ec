"""How a reference's functions are called and read, by `dlop check`, `dlop bench` and `dlop.testing.check`."""

import json
import subprocess
import types

import numpy as np
import pytest

import dlop
import dlop.testing
from dlop._checking.program import PROGRAM

COPY = 'PLUGIN({"f(x: f32[N]) -> (y: f32[N])", copy})'


def check(plugin, op, call, function):
    return dlop.testing.check(plugin, {op: function}, ops=[op], options=["--call", call])


def test_a_function_gets_wide_floats_and_attributes_by_name(own):
    signature = (
        "f(x: f32[N], index: i8[2], z: c64[], absent: f32[N]?, xs: bf16[each K]+, a: csr f32[2, 2],"
        ' k: int[] = [1, 2], on: bool = true, lo: float? = None, mode: str = \\"é\\",'
        " to: dtype = f16, p: float = 1) -> (y: f32[N])"
    )
    seen = []

    def f(x, index, z, absent, xs, a, *, p, to, mode, lo, on, k):
        arrays = [(each.dtype.name, each.shape) for each in (x, index, z, *xs, a)]
        seen.append((arrays, absent, repr((k, on, lo, mode, to, p))))
        return x

    call = "x: [3], index: [2], z: [], xs: [1], xs: [4], a: csr [2, 2]"
    check(own(f'PLUGIN({{"{signature}", copy}})'), "f", call, f)
    arrays = [("float64", (3,)), ("int8", (2,)), ("complex128", ()), ("float64", (1,)), ("float64", (4,))]
    assert seen[0] == (
        [*arrays, ("float64", (2, 2))],
        None,
        "([1, 2], True, None, 'é', dtype('float16'), 1.0)",
    )


TWO_AND_SAVED = """
    static DlopStatus f(const DlopCall* call) {
      const float x = *input(call, 0);
      *output(call, 0) = x, *output(call, 1) = 2 * x, *output(call, 2) = 3 * x, *input(call, 1) += x;
      return DLOP_OK;
    }
    PLUGIN({"f(x: f32[], w: mut f32[]) -> (a: f32[], s: saved f32[], b: f32[])", f})
"""


def in_place(x, w):
    w += x
    return x, 3 * x


@pytest.mark.parametrize(
    ("function", "wrong"),
    [
        (in_place, None),
        (lambda x, w: (x, 3 * x, w + x), None),
        (lambda x, w: (x, 2 * x, 3 * x, w + x), None),
        (lambda x, w: (x, None, w + x), None),
        (lambda x, w: (x, 3 * x), "'w'"),
        (lambda x, w: (x, 4 * x, w + x), "'b'"),
        (lambda x, w: (x, x, 3 * x, w + x), "'s'"),
    ],
)
def test_results_are_the_outputs_and_then_the_written_inputs(own, function, wrong):
    plugin = own(TWO_AND_SAVED)
    if wrong is None:
        assert check(plugin, "f", "", function).startswith("ok   f")
        return
    with pytest.raises(AssertionError, match=f"FAIL f: wrong-value\n +what: +{wrong} is "):
        check(plugin, "f", "", function)


def test_lists_sparse_tensors_and_sizes_that_only_the_op_knows(plugin, basics):
    check(plugin("real"), "chunk", "x: [6], parts = 3", lambda x, parts: np.split(x, parts, -1))
    check(plugin("sparse"), "spmm", "a: csr [5, 4], N = 3", np.matmul)
    check(basics, "nonzero", "x: [3] = [1, 0, 2]", np.flatnonzero)
    with pytest.raises(AssertionError, match=r"the size of '.*' is 2, where the reference gives 3"):
        check(basics, "nonzero", "x: [3] = [1, 0, 2]", lambda x: np.arange(3))


def test_the_tolerance_follows_the_dtype_unless_a_function_has_its_own(own):
    plugin = own("""
        static DlopStatus f(const DlopCall* call) {
          const int64_t bytes = count(call->inputs[0]) * call->inputs[0]->dl.dtype.bits / 8;
          __builtin_memcpy(output(call, 0), input(call, 0), bytes);
          return DLOP_OK;
        }
        PLUGIN({"f(x: T[N]) -> (y: T[N]) where T: f16 | f32 | f64", f})
    """)

    def nearly(x):
        return x * 1.001

    check(plugin, "f", "x: f16[8]", nearly)
    with pytest.raises(AssertionError, match="wrong-value"):
        check(plugin, "f", "x: f32[8]", nearly)
    nearly.tolerance = 0.002
    check(plugin, "f", "x: f32[8]", nearly)
    assert "its f64 kernel rounds something to f32" in check(plugin, "f", "x: f64[8]", np.float32)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 / 0, "its reference raises ZeroDivisionError: division by zero, at line"),
        (lambda x: x[1:], r"its reference must give the shape \[3\] for 'y'; got \[2\]"),
        (lambda x: (x, x), r"its reference must return \(y\); got 2 values"),
        (lambda x: None, r"its reference must return \(y\); got 0 values"),
        (lambda x: "x", "its reference must give f32 numbers for 'y'; got <U1"),
    ],
)
def test_a_function_that_gives_nothing_to_compare_does_not_pass(own, function, message):
    with pytest.raises(AssertionError, match=f"UNCHECKED f\n +why: +{message}"):
        check(own(COPY), "f", "x: [3]", function)


def test_the_calls_that_a_function_fails_on_are_noted(own):
    report = dlop.testing.check(own(COPY), {"f": lambda x: x + 0 * x[5]}, options=["--quick"])
    assert "its reference raises IndexError" in report


def test_a_backward_needs_no_function(check, faulty, tmp_path):
    (tmp_path / "ref.py").write_text("def factor(x):\n    return None\n")
    report = check(faulty("wrong-gradient"), "factor", "factor_backward", f"--reference={tmp_path}/ref.py")
    assert report.notes == []


def test_a_file_may_print_and_import_its_neighbours(dlop_command, own, tmp_path):
    plugin = own('PLUGIN({"f(x: f32[N]) -> (y: f32[N])", copy}, {"g(x: f32[N]) -> (y: f32[N])", copy})')
    (tmp_path / "its_neighbour.py").write_text("SCALE = 1\n")
    file = tmp_path / "my ref.py"
    file.write_text(
        "from its_neighbour import SCALE\nprint('{')\ndef f(x):\n    print('}')\n    return SCALE * x\n"
    )
    status, out, err = dlop_command("check", plugin, "--reference", file, "--quick", "--json")
    assert (status, json.loads(out)["notes"]) == (0, ["the reference has no function for g"])
    assert err.startswith("{\n}\n")


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "the reference must be a Python file; got '"),
        ("\nimport no_such_module", "ModuleNotFoundError: No module named 'no_such_module', at line 2"),
        ("def other(x): ...", "the reference must have a function that is named after an op of faulty"),
    ],
)
def test_a_bad_file_gets_one_message(dlop_command, own, tmp_path, command, text, message):
    if text:
        (tmp_path / "ref.py").write_text(text)
    status, out, err = dlop_command(command, own(COPY), "--reference", tmp_path / "ref.py")
    assert (status, out) == (1, "")
    assert err.startswith("dlop: error: ") and message in err


def test_the_native_program_says_what_a_reference_needs(own):
    done = subprocess.run([PROGRAM, own(COPY), "--reference=ref.py"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        2,
        "dlop: error: --reference needs Python, so give it to the dlop command\n",
    )


def test_the_function_for_pytest_takes_a_module_and_names_bad_arguments(basics):
    module = types.ModuleType("ref")
    module.square, module.__file__ = np.abs, "ref.py"
    with pytest.raises(AssertionError, match=r"replay: dlop check \S+ square --call .* --reference=ref.py"):
        dlop.testing.check(basics, module, ops=["square"])
    with pytest.raises(dlop.Error, match="has no op"):
        dlop.testing.check(basics, ops=["cube"])
    with pytest.raises(dlop.ArgumentError, match="check: 'ops' must be a list of strings; got 'square'"):
        dlop.testing.check(basics, ops="square")
    with pytest.raises(
        dlop.ArgumentError, match="check: 'reference' must be a path, a module or a dict; got 1"
    ):
        dlop.testing.check(basics, 1)
    with pytest.raises(dlop.ArgumentError, match=r"'plugin' must be a library.*got Op.*ops=\['square'\]"):
        dlop.testing.check(basics.square)


def test_a_generated_function_is_checked_as_its_library_is():
    @dlop.elementwise
    def softplus(x):
        return np.logaddexp(x, 0)

    assert "0 findings" in check(softplus, "softplus", "x: f32[5]", softplus.__wrapped__)
    with pytest.raises(AssertionError, match="FAIL softplus: wrong-value"):
        check(softplus, "softplus", "x: f32[5]", np.abs)


def test_bench_times_the_reference_in_the_ops_dtype(dlop_command, own, tmp_path):
    file = tmp_path / "ref.py"
    file.write_text(
        "import time\ndef f(x):\n    assert (x.dtype, x.shape) == ('float32', (8,))\n    time.sleep(0.01)\n"
    )
    words = ["bench", own(COPY), "f", "--call", "N = 8", "--reference", file]
    (entry,) = json.loads(dlop_command(*words, "--json")[1])
    assert entry["reference_seconds"] >= 0.01
    assert entry["speedup"] == pytest.approx(entry["reference_seconds"] / entry["seconds"])
    assert "x the reference's speed  x: f32[8]" in dlop_command(*words)[1]
