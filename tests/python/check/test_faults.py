"""Each plugin in tests/plugins/faulty is caught for its one fault, at the smallest call, which replays."""

import shlex

import pytest
from toolchain import PLUGINS

import dlop

# kind -> op -> the smallest failing call, and a part of the message
OP_FAULTS = {
    "bad-statement": {
        "unknown_name": (None, "'V' is not an attribute, and no input has it alone as a dimension"),
        "no_comparison": (None, "at column 9: expected a comparison, got the end"),
        "wrong_rank": (None, "its sample number 1 is not valid: 'x' must be f32[N]"),
        "few_values": (None, "'x' needs 2 values; got 1"),
        "waives_much": (None, "it can waive only nondeterministic, "),
    },
    "crash": {
        "divides": ("x: f32[1, 0]", "it died of SIGFPE"),
        "asserts": ("x: f32[]", "Assertion `call->inputs[0]->dl.ndim > 0' failed"),
        "exits": ("x: f32[101]", "it ended the process, with status 0"),
        "needs_bias": ("x: f32[1]", "it died of SIGSEGV"),
    },
    "hang": {"waits": ("x: f32[]", "it did not return within 1 s")},
    "failure": {
        "empty": ("x: f32[0]", "it fails: empty: cannot do that\nIt takes x: f32["),
        "rank_0": ("x: f32[]", "it fails: rank_0: cannot do that"),
        "odd": ("x: f32[1]", "it fails: odd: cannot do that\nIt takes x: f32["),
    },
    "out-of-bounds-read": {
        "after": ("x: f32[1]", "it reads byte 4 of 'x', which has 4 bytes"),
        "before": ("x: f32[1]", "it reads byte -4 of 'x'"),
        "gather": ("x: f32[1], index: i64[1]", "it reads byte 4 of 'x', which has 4 bytes"),
    },
    "out-of-bounds-write": {
        "after": ("x: f32[9]", "it writes byte 36 of 'y', which has 36 bytes"),
        "before": ("x: f32[1]", "it writes byte -4 of 'y'"),
        "no_tail": ("x: f64[32]", "it writes byte 256 of 'y', which has 256 bytes"),
        "positives": ("x: f32[1]", "it writes byte 0 of 'y', which has 0 bytes"),
    },
    "input-write": {"negate": ("x: f32[1]", "it writes byte 0 of 'x', which is not mut")},
    "unwritten-output": {
        "tail": ("x: f32[17]", "'y'[16] is"),
        "one_tail": ("x: f32[1, 22]", "'y'[0, 21] is"),
        "least": ("x: f32[]", "'y' is"),
        "adds": ("x: f32[1]", "'y'[0] is"),
        "only_f32": ("x: i16[1]", "'y'[0] is"),
    },
    "workspace-overrun": {"staged": ("x: f32[2]", "it writes byte 4 of its workspace, which has 4 bytes")},
    "unwritten-workspace": {
        "total": ("x: f32[1]", "it reads workspace or scratch that it has not written"),
        "first_of_sign": ("x: f32[1]", "'y'[0] is 1, not 0"),
    },
    "invalid-sparse": {
        "columns": ("x: f32[1]", "the indices of 'y' must be in [0, 1); got indices[0] = 1"),
        "rows": ("x: f32[1]", "the indptr of 'y' must rise from 0 to its 1 entries; got indptr[1] = 0"),
    },
    "nondeterministic": {"noise": ("like: f32[1]", "on a second run, 'y'[0] is")},
    "thread-dependent": {
        "scan": ("x: f32[2000]", "threads and not 1, 'y'[1000] is"),
        "race": ("x: f32[64]", "one of which waits midway for the other"),
    },
    "false-reuse": {"reverse": ("x: f32[2]", "with 'y' in the buffer of 'x', 'y'[1] is")},
    "false-strides": {
        "dense": ("x: f32[2]", "with 'x' spread over gaps, 'y'[1] is"),
        "dense_output": ("x: f32[2]", "'y' reversed, it writes byte 8 of 'y'"),
        "no_zero": ("x: f32[2]", "with 'x' repeated by a first stride of 0, it reads byte 4 of 'x'"),
        "no_last_zero": ("x: f32[1, 2]", "with 'x' repeated by a last stride of 0"),
        "dense_rows": ("x: f32[2, 1]", "with 'x' reversed in its first dimension"),
    },
    "false-batch": {
        "centre": ("x: f32[2]", "run alone, entry 1 of the 2 in '...' differs"),
        "mean": ("x: f32[2]", "a summed output is not the sum over the entries of '...'"),
        "uniform": ("like: f32[2]", "must number its elements from its key's `first`"),
    },
    "false-shard": {
        "biased": (
            "x: f32[2], bias: f32[]",
            "an output without 'K' is not the sum over slices of 'K': 'y' is",
        ),
        "squared": ("x: f32[2]", "is not the sum over slices of 'K'"),
        "blocks": ("x: f32[16]", "is not the sum over slices of 'K'"),
        "scaled": ("x: f32[2], scale: f32[]", "is not the sum over slices of 'K'"),
        "total": ("x: f32[2]", "on the slice 0:1 of 'K', 'y' is"),
        "scan": ("x: f32[1, 2]", "on the slice 1:2 of 'N', 'y'[0, 0] is"),
        "spread": ("x: f32[2], grad_y: f32[]", "is not the sum over slices of 'K': 'grad_bias' is"),
        "number": ("x: f32[2]", "on the slice 1:2 of 'N', 'x'[0] is 0, not 1"),
        "never_empty": ("x: f32[2]", "is not the sum over slices of 'K'"),
    },
    "false-optional": {"twice": ("x: f32[1]", "without the optional output 'again', 'y'[0] is")},
    "stale-state": {
        "by_address": ("w: f32[]", "after a call with other values at the same addresses"),
        "without_version": ("w: f32[]", "after a call with an older version of its inputs"),
        "first_attribute": ("w: f32[], scale = 0.5", "after the call w: f32[], scale = "),
    },
    "leak": {"allocates": ("x: f32[]", "about 32 bytes"), "maps": ("x: f32[]", "about 8192 bytes")},
    "wrong-gradient": {
        "factor": ("x: f32[1]", "factor_backward gives"),
        "curve": ("x: f32[1]", "curve_backward gives"),
        "branch": ("x: f32[1]", "branch_backward gives 0 for 'x'[0] = -"),
        "constant": ("x: f64[1]", "constant_backward gives"),
        "tail": ("x: f32[33]", "tail_backward gives 0 for 'x'[32]"),
        "narrow": ("x: f16[1]", "narrow_backward gives"),
        "one_dtype": ("x: f16[1]", "one_dtype_backward gives"),
        "slope": ("x: f32[1], grad_y: f32[1]", "for 'grad_y'[0]"),
    },
    "wrong-tangent": {
        "factor": ("x: f32[1]", "factor_tangent gives"),
        "unscaled": ("x: f32[1]", "unscaled_tangent gives"),
        "either": ("a: f32[1], b: f32[1]", "with all its inputs moving"),
        "written": ("x: f32[1]", "written_tangent gives"),
        "longer": ("x: f32[0]", "'tangent_y' must be f32[0], as 'y' is; got f32[2]"),
    },
}
LIBRARY_FAULTS = {
    "load-failure": "'M' is not an attribute, and no input has it alone as a dimension",
    "extra-export": "besides its entry it exports helper\n",
    "newer-library": "it needs more than a manylinux_2_28 wheel may:\nGLIBC_2.30, for gettid",
}
DEVICE_FAULTS = {
    "device-mismatch": {"gelu": ("x: f32[1]", "as on the CPU")},
    "wrong-stream": {"twice": ("x: f32[1]", "with its inputs still on their way on the call's stream")},
    "unsafe-capture": {
        "waits": ("x: f32[]", "it cannot be captured in a graph, since its kernel waits for the device"),
        "frozen": ("like: f32[1]", "replayed from a graph"),
    },
}


def assert_caught(check, report, kind, faults):
    assert {(each.op, each.kind, each.call) for each in report.findings} == {
        (op, kind, call) for op, (call, _) in faults.items()
    }
    assert [op.name for op in report.ops if op.status == "unchecked"] == []
    for finding in report.findings:
        assert faults[finding.op][1] in finding.message
        (again,) = check(*shlex.split(finding.replay)[1:]).findings
        assert (again.op, again.kind, again.call, again.seed) == (
            finding.op,
            kind,
            finding.call,
            finding.seed,
        )
        assert kind == "nondeterministic" or again.message == finding.message


@pytest.mark.parametrize("kind", OP_FAULTS)
def test_a_fault_in_an_op(check, faulty, kind):
    limit = ["--timeout", "1"] if kind == "hang" else []
    assert_caught(check, check(faulty(kind), *limit), kind, OP_FAULTS[kind])


@pytest.mark.full
@pytest.mark.parametrize("seed", ["1", "2", "3"])
@pytest.mark.parametrize("kind", sorted(OP_FAULTS.keys() - {"hang"}))
def test_other_seeds_find_the_same(check, faulty, kind, seed):
    found = check(faulty(kind), "--seed", seed).findings
    assert {(each.op, each.kind) for each in found} == {(op, kind) for op in OP_FAULTS[kind]}


def test_scratch_is_checked_as_workspace_is(check):
    report = check(dlop.library.compile(PLUGINS / "faulty/scratch.cpp").__file__)
    assert [(each.op, each.kind) for each in report.findings] == [
        ("unwritten", "unwritten-workspace"),
        ("overruns", "workspace-overrun"),
    ]
    assert "past the end of its scratch memory\nin " in report.findings[1].message


@pytest.mark.parametrize("kind", LIBRARY_FAULTS)
def test_a_fault_in_the_library(check, faulty, kind):
    (finding,) = check(faulty(kind), "--manylinux", "2_28").findings
    assert (finding.kind, finding.op) == (kind, None)
    assert LIBRARY_FAULTS[kind] in finding.message
    assert check(*shlex.split(finding.replay)[1:]).findings == [finding]


@pytest.mark.parametrize(
    ("kind", "code", "message"),
    [
        (
            "crash",
            "DlopStatus dlop_plugin_entry(DlopRegistrar* r) { __builtin_abort(); }",
            "as it loads, it died",
        ),
        (
            "hang",
            "DlopStatus dlop_plugin_entry(DlopRegistrar* r) { for (;;) {} }",
            "as it loads, it did not return",
        ),
        (
            "crash",
            "__attribute__((destructor)) static void end(void) { __builtin_trap(); }\n"
            'PLUGIN({"copy(x: f32[N]) -> (y: f32[N])", copy})',
            "as the process ends, it died",
        ),
    ],
)
def test_a_fault_outside_any_kernel(check, own, kind, code, message):
    (finding,) = check(own(code), "--timeout", "1" if kind == "hang" else "10").findings
    assert (finding.kind, finding.op) == (kind, None)
    assert finding.message.startswith(message)


def test_a_fault_that_takes_earlier_calls_replays_with_them(check, own):
    plugin = own("""
        static DlopStatus remembers(const DlopCall* call) {
          static int was_one;
          was_one |= count(call->inputs[0]) == 1;
          return was_one && count(call->inputs[0]) > 100 ? DLOP_FAILED : copy(call);
        }
        PLUGIN({"remembers(x: f32[N]) -> (y: f32[N])", remembers})
    """)
    (finding,) = check(plugin).findings
    assert finding.message.endswith("so it takes earlier calls, or chance")
    assert check(*shlex.split(finding.replay)[1:]).findings == [finding]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("_MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON)", "flushing tiny floats"),
        ("fesetround(FE_UPWARD)", "rounding mode"),
    ],
)
def test_a_changed_mode_of_arithmetic_is_leaked_state(check, own, change, message):
    code = f"""#include <fenv.h>
        #include <xmmintrin.h>
        static DlopStatus changes(const DlopCall* call) {{ {change}; return copy(call); }}
        PLUGIN({{"changes(x: f32[]) -> (y: f32[])", changes}})
    """
    in_entry = code.replace("PLUGIN(", f"#define define(...) ({change}, define(__VA_ARGS__))\nPLUGIN(")
    for source, op in [(code, "changes"), (in_entry, None)]:
        (finding,) = check(own(source, "-lm")).findings
        assert (finding.kind, finding.op) == ("stale-state", op)
        assert message in finding.message


def test_a_backward_is_checked_as_an_op_on_its_forwards_results(check, own):
    plugin = own("""
        static DlopStatus scatter(const DlopCall* call) {
          output(call, 0)[(int)*input(call, 1)] = *input(call, 0);
          return DLOP_OK;
        }
        static DlopStatus first(const DlopCall* call) { return *output(call, 1) = 0, copy(call); }
        PLUGIN({"first(x: f32[N]) -> (y: f32[], at: saved f32[]) where N >= 1", first, "scatter"},
               {"scatter(grad_y: f32[], at: f32[], x: f32[N]) -> (grad_x: f32[N])", scatter})
    """)
    report = check(plugin)
    (finding,) = report.findings
    assert (finding.op, finding.kind) == ("scatter", "unwritten-output")
    assert finding.call == "grad_y: f32[], at: f32[], x: f32[2]"
    assert check(*shlex.split(finding.replay)[1:]).findings == [finding]
    assert report.ops[0].reason == "its gradient comes from scatter, which has not passed"


def test_a_backward_fails_with_the_gradient_that_it_gives(check, faulty):
    report = check(faulty("wrong-gradient"), "factor", "factor_backward", "square", "slope", "bend")
    assert [(op.name, op.status, op.reason) for op in report.ops] == [
        ("factor", "failed", None),
        ("factor_backward", "failed", "it is part of the wrong-gradient finding of factor"),
        ("square", "passed", None),
        ("slope", "failed", None),
        ("bend", "failed", "it is part of the wrong-gradient finding of slope"),
    ]
    assert [finding.op for finding in report.findings] == ["factor", "slope"]


def test_a_backward_must_take_what_its_forward_gives(check, own):
    plugin = own("""PLUGIN({"same(x: f32[*S]) -> (y: f32[*S])", copy, "back"},
                           {"back(grad_y: f32[N]) -> (grad_x: f32[N])", copy})""")
    (finding,) = check(plugin).findings
    assert (finding.op, finding.kind) == ("back", "failure")
    assert "its signature refuses what its forward gives it" in finding.message


def test_a_backward_that_no_op_names_is_noted(check, own):
    plugin = own("""PLUGIN({"f(x: f32[N]) -> (y: f32[N])", copy},
                           {"f_backward(grad_y: f32[N]) -> (grad_x: f32[N])", copy})""")
    report = check(plugin)
    assert report.passed
    note = "it has no gradient, since it does not name f_backward as its backward"
    assert [op.notes for op in report.ops] == [[note], []]


def test_openmp_loops_of_a_plugins_own_get_other_thread_counts(check, own):
    plugin = own(
        """
        static DlopStatus total(const DlopCall* call) {
          float sum = 0;
        #pragma omp parallel for reduction(+ : sum) if (count(call->inputs[0]) > 200)
          for (int64_t i = 0; i < count(call->inputs[0]); ++i) sum += input(call, 0)[i];
          return *output(call, 0) = sum, DLOP_OK;
        }
        PLUGIN({"total(x: f32[N]) -> (y: f32[])", total},
               {"waived(x: f32[N]) -> (y: f32[])", total,
                .extension = {DLOP_CHECK_WAIVER, 1, "thread-dependent"}})
        """,
        "-fopenmp",
    )
    report = check(plugin)
    assert [(each.op, each.kind) for each in report.findings] == [("total", "thread-dependent")]
    assert (report.ops[1].status, report.ops[1].notes) == ("passed", ["it waives thread-dependent"])
    assert "it needs libgomp.so.1, which is not a part of the C and C++ runtimes" in report.notes


@pytest.mark.parametrize("kind", DEVICE_FAULTS)
def test_a_fault_on_a_device(check, faulty, runtime, kind):
    source = PLUGINS / "faulty" / f"{kind.replace('-', '_')}.cu"
    path = runtime.compile(source).__file__ if source.exists() else faulty(kind)
    report = check(path, *DEVICE_FAULTS[kind], "--device", runtime.name)
    assert report.devices == ["cpu", runtime.name]
    assert {finding.device for finding in report.findings} == {runtime.name}
    assert_caught(check, report, kind, DEVICE_FAULTS[kind])
