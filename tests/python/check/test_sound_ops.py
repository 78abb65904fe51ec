"""The checker finds nothing in sound ops, and passes none that it could not check.

CTest runs its quick check on the examples and the standard ops, as dlop_add_plugin registers them.
"""

import math
import re

import pytest
from toolchain import ROOT, run, tool

import dlop
from dlop._checking.program import PROGRAM

EXAMPLES = (ROOT / "examples/CMakeLists.txt").read_text()


def assert_passes(report):
    assert (report.findings, [op for op in report.ops if op.status != "passed"]) == ([], [])


@pytest.mark.parametrize(
    "seed", ["0", *(pytest.param(str(seed), marks=pytest.mark.full) for seed in range(1, 5))]
)
def test_awkward_ops_pass(check, plugin, seed):
    report = check(plugin("checked").__file__, "--seed", seed, "--device", "cpu")
    assert_passes(report)
    assert {op.name for op in report.ops if op.notes} == {"round", "straight_through", "largest"}
    assert {op.name for op in report.ops if op.calls < 25} == {"lengths"}


@dlop.elementwise
def rough(x, y):
    """It has poles, kinks, stairs and NaNs, and states no domain."""
    stairs = min(max(x, 0.1 * x), 1.5) + round(16 * x) / 16
    return math.tan(3 * x) + math.log(abs(y)), stairs, x**y, math.sin(40 * x) / (x - y)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.full)])
def test_finite_differences_do_not_cry_wolf(check, seeds):
    for seed in seeds:
        assert_passes(check(rough.library.__file__, "rough", "--seed", str(seed), "--device", "cpu"))


def test_a_rounding_may_cross_a_pole(check):
    """For one x of this call, tan(3 * x) is -4e6 in f64, and 8e7 once the product is rounded to f32."""
    call = "x: f32[184326], y: f32[184326]"
    assert_passes(
        check(rough.library.__file__, "rough", "--call", call, "--seed", "11067", "--device", "cpu")
    )


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("dropout", "dropout"),
        ("sparse", "spmm_backward"),
        pytest.param("llm", "linear_cross_entropy", marks=pytest.mark.full),
        *(
            pytest.param(name, None, marks=pytest.mark.full)
            for name in ("adamw", "dropout", "sparse", "gemm_relu", "conv_relu", "relu3")
        ),
    ],
)
def test_examples_pass_on_a_device(check, runtime, name, op):
    path, ops = runtime.plugin(name).__file__, [op] if op else []
    report = check(path, *ops, "--device", runtime.name, "--manylinux", "2_41")
    assert_passes(report)
    assert report.ops[0].calls > check(path, report.ops[0].name, "--device", "cpu").ops[0].calls


@pytest.mark.full
@pytest.mark.parametrize("name", ["dlop", *re.findall(r"dlop_add_plugin\((\w+)", EXAMPLES)])
def test_the_examples_and_the_standard_ops_pass_the_usual_check(check, plugin, name):
    path = PROGRAM.parent / "dlop/ops.so" if name == "dlop" else plugin(name).__file__
    assert_passes(check(path, "--device", "cpu", "--manylinux", "2_41", quick=False))


def test_the_example_in_rust_passes(check, tmp_path):
    source, plugin = ROOT / "examples/rust/cumsum.rs", tmp_path / "cumsum.so"
    run(tool("rustc"), "--edition", "2021", "-O", "--crate-type", "cdylib", source, "-o", plugin)
    report = check(plugin)
    assert_passes(report)
    assert "cumsum" in [op.name for op in report.ops]


def test_ranges_may_share_what_they_lock(check, own):
    plugin = own("""
        #include <pthread.h>
        static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
        static DlopStatus range(void* call, int64_t begin, int64_t end) {
          pthread_mutex_lock(&lock);
          for (int64_t i = begin; i < end; ++i) *output(call, 0) += input(call, 0)[i] > 0;
          return pthread_mutex_unlock(&lock);
        }
        static DlopStatus positives(const DlopCall* call) {
          *output(call, 0) = 0;
          return call->resource->parallel_for(call->resource, count(call->inputs[0]), 32, range, (void*)call);
        }
        PLUGIN({"positives(x: f32[N]) -> (y: f32[])", positives})
    """)
    assert_passes(check(plugin, "positives", "--call", "N = 100"))


def test_an_op_that_cannot_be_called_is_unchecked(check, own):
    plugin = own("""
        static DlopStatus refuses(const DlopCall* call) {
          for (int64_t i = 0; i < count(call->inputs[0]); ++i) {
            if (input(call, 0)[i] == 7) continue;
            return call->resource->fail(call->resource, DLOP_INVALID_ARGUMENT, "not 7");
          }
          return copy(call);
        }
        PLUGIN({"never(x: f32[N]) -> (y: f32[N]) where N % 2 == 1, N % 4 == 0", copy},
               {"named(x: f32[N], mode: str) -> (y: f32[N])", copy},
               {"sevens(x: f32[N]) -> (y: f32[N])", refuses},
               {"sampled(x: f32[N], mode: str) -> (y: f32[N])", copy,
                .extension = {DLOP_CHECK_SAMPLE, 1, "mode = \\"a\\""}},
               {"bounded(x: f32[N]) -> (y: f32[N])", refuses, .extension = {DLOP_CHECK_DOMAIN, 1, "x == 7"}})
    """)
    report = check(plugin)
    assert (report.passed, report.findings) == (False, [])
    assert [op.status for op in report.ops] == ["unchecked"] * 3 + ["passed"] * 2
    assert report.ops[0].reason.startswith("no valid call could be made: never: N % ")
    assert report.ops[1].reason.endswith("the attribute 'mode' has no default and no choices")
    assert report.ops[2].reason.startswith("it refuses nearly every call, so it may need a domain")


def test_a_dtype_that_a_kernel_lacks_is_a_note(check, own):
    plugin = own("""
        static DlopStatus f32_only(const DlopCall* call) {
          if (call->inputs[0]->dl.dtype.bits == 32) return copy(call);
          return call->resource->fail(call->resource, DLOP_UNSUPPORTED, "no code for that");
        }
        PLUGIN({"copy(x: T[N]) -> (y: T[N]) where T: f32 | f64", f32_only})
    """)
    (op,) = check(plugin).ops
    assert op.status == "passed"
    assert [note.startswith("for x: f64[") and note.endswith("no code for that") for note in op.notes] == [
        True
    ]


@pytest.mark.parametrize(
    ("signature", "seen"),
    [
        ("f(x: T[]) -> (y: f32[])", "call->inputs[0]->dl.dtype.code == kDLFloat8_e5m2"),
        (
            "f(x: T[], z: U[]) -> (y: f32[])",
            "call->inputs[0]->dl.dtype.bits == 128 && call->inputs[1]->dl.dtype.code == kDLBool",
        ),
        ("f(xs: f32[each N]+) -> (y: f32[])", "call->num_inputs == 3"),
        ("f(a: csr f32[M, K]) -> (y: f32[])", "call->inputs[0]->indices->dtype.bits == 32"),
        (
            "f(a: row_sparse f32[M, K]) -> (y: f32[])",
            "count(call->inputs[0]) && !call->inputs[0]->indices->shape[0]",
        ),
        ("f(x: f32[*A, K @ axis, *B], axis: int) -> (y: f32[])", "call->attrs[0].as.i == -2"),
        ("f(x: f32[N], p: float = 0.5) -> (y: f32[]) where 0 <= p <= 1", "call->attrs[0].as.f == 1"),
        ("f(x: f32[N], fast: bool = false) -> (y: f32[])", "call->attrs[0].as.i"),
        ("f(x: f32[M, K]) -> (y: f32[]) where K == 4096", "call->inputs[0]->dl.shape[0] == 0"),
        ("f(x: f32[M, K]) -> (y: f32[])", "call->inputs[0]->dl.shape[1] > 1024"),
    ],
)
def test_the_calls_reach_each_corner(check, own, signature, seen):
    plugin = own(f"""
        static DlopStatus f(const DlopCall* call) {{
          *output(call, 0) = 0;
          return {seen} ? DLOP_FAILED : DLOP_OK;
        }}
        PLUGIN({{"{signature}", f}})
    """)
    assert [finding.kind for finding in check(plugin).findings] == ["failure"]


@pytest.mark.parametrize(
    ("signature", "steps"),
    [
        (
            "f(x: f32[N, H, W], w: f32[KH, KW], padding: int = 0)"
            " -> (y: f32[N, H + 2 * padding - KH + 1, W + 2 * padding - KW + 1])"
            " where padding >= 0, 1 <= KH <= H + 2 * padding, 1 <= KW <= W + 2 * padding",
            "count(call->outputs[0]) * count(call->inputs[1])",
        ),
        (
            "f(q: f32[S], k: f32[L]) -> (y: f32[S]) where S <= L",
            "count(call->inputs[0]) * count(call->inputs[1])",
        ),
    ],
    ids=["convolution", "attention"],
)
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.full)])
def test_meeting_a_clause_does_not_make_a_call_huge(check, own, signature, steps, seeds):
    plugin = own(f"""
        static DlopStatus f(const DlopCall* call) {{
          if ({steps} > 1 << 26) return DLOP_FAILED;
          __builtin_memset(output(call, 0), 0, sizeof(float) * count(call->outputs[0]));
          return DLOP_OK;
        }}
        PLUGIN({{"{signature}", f}})
    """)
    for seed in seeds:
        assert_passes(check(plugin, "--seed", str(seed)))


def test_clauses_that_leave_no_choice_get_a_huge_call(check, own):
    signature = "f(a: f32[M], b: f32[K], c: f32[N]) -> (y: f32[M]) where M == 4096, K == M, N % 64 == 0"
    assert_passes(check(own(f'PLUGIN({{"{signature}", copy}})')))
