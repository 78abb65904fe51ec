"""Faults that show only in an op's values, each beside a sound twin, and sound ops that look faulty."""

import math
import shlex

import numpy as np
import pytest
from toolchain import PLUGINS

import dlop

REFERENCE = f"--reference={PLUGINS}/faulty/reference.py"

# plugin -> op -> the kind of finding with no reference, and a part of the message
FAULTS = {
    "large": {
        "block_sum": ("size-dependent", "shuffled along its dimension of 513"),
        "tail_norm": ("size-dependent", "look at the tail after a block"),
        "tail_bias": ("size-dependent", "shuffled along its dimension of 385"),
        "scan": ("size-dependent", "shifted along its dimension of 513"),
        "online_logsumexp": ("size-dependent", "look at how blocks are joined"),
        "matmul": ("size-dependent", "shuffled along its dimension of 1025"),
        "pick": ("size-dependent", "shuffled along its dimension"),
        "weigh": ("wrong-gradient", "for 'w'[0]"),
        "centre": ("wrong-gradient", "centre_backward gives"),
        "count_positive": ("thread-dependent", "as it writes what another writes too"),
        "squared_norm": ("thread-dependent", "as it writes what another writes too"),
        "embed": ("index-overflow", "as with fewer zeros"),
        "double_rows": ("index-overflow", "as with fewer zeros"),
        "negate": ("index-overflow", "as with fewer zeros"),
        "first_column": ("index-overflow", "it reads byte -8589934592 of 'x'"),
        "strided_sum": ("index-overflow", "dimension spread over 2^32 elements"),
        "frequencies": ("stale-state", "in a process whose first call was x: f32[2], base = "),
        "window": ("stale-state", "in a process whose first call was x: f32[2],"),
    },
    "values": {
        "softmax": ("needless-overflow", "'y'[0] is -nan"),
        "negative_softmax": ("needless-overflow", "with 'x' moved by -120"),
        "softplus": ("needless-overflow", "it is 88.7"),
        "sigmoid_backward": ("needless-overflow", "'grad_x'[0] is"),
        "hardswish": ("wrong-gradient", "with 'x' "),
        "far_softplus": ("wrong-gradient", "with 'x' moved by 24"),
        "least_max": ("wrong-value", "That is the least positive float"),
        "leaky": ("dtype-mismatch", "where the same call in f32 gives"),
        "norm_without_eps": ("dtype-mismatch", "where the same call in f32 gives"),
        "norm_narrow_total": ("dtype-mismatch", "where the same call in f32 gives"),
        "norm_narrow_square": ("dtype-mismatch", "with 'x' scaled by 256"),
        "half_sum": ("dtype-mismatch", "with its floats moved by 2"),
        "flip": ("axis-mismatch", "where axis = "),
        "shift_scale": ("false-fusion", "where the chain shift, scale gives"),
        "add_gelu": ("false-fusion", "where the chain add, gelu gives"),
        "cube": ("wrong-tangent", "cube_tangent gives"),
    },
}
# What may be intended gets a note, until a reference says otherwise.
NOTED = {
    "row_max": "with all of 'x' negative, 'y' is 0",
    "relu": "with NaN for 'x'[0], no result is NaN",
    "standardise": "though a small shift changes nothing",
}
SLOW = {
    "first_column",
    "centre",
    "matmul",
    "norm_narrow_total",
    "tail_norm",
    "online_logsumexp",
    "cube",
    "half_sum",
    "tail_bias",
    "add_gelu",
}
WRONG_FORMULAS = ["gelu", "variance", "quantise", "adagrad"]


@pytest.fixture(scope="session")
def path():
    return lambda name: dlop.library.compile(next(PLUGINS.rglob(f"{name}.cpp"))).__file__


def assert_replays(check, finding):
    words = shlex.split(finding.replay.removeprefix("dlop "))[1:]
    (again,) = check(*words, quick=False).findings
    assert (again.kind, again.call) == (finding.kind, finding.call)
    # A slow machine gets a call of 2^31 elements in place of 2^32, and the message names the call.
    assert again.message == finding.message or finding.kind in ("stale-state", "index-overflow")


def assert_passes(report):
    assert (report.findings, [op for op in report.ops if op.status != "passed"]) == ([], [])


def sound_twins(path, name):
    library = dlop.library.load(path(name))
    return [op.__name__ for op in library if op.__name__.startswith("sound_")]


@pytest.mark.parametrize(
    ("name", "op"),
    [
        pytest.param(name, op, marks=[pytest.mark.full] * (op in SLOW))
        for name, ops in FAULTS.items()
        for op in ops
    ],
)
def test_a_fault_is_found_with_no_reference(check, path, name, op):
    (finding,) = check(path(name), op, "--device", "cpu", quick=False).findings
    kind, message = FAULTS[name][op]
    assert finding.kind == kind
    assert message in finding.message
    assert ("--call" in finding.replay) == (kind != "index-overflow")
    assert_replays(check, finding)


@pytest.mark.full
@pytest.mark.parametrize("seed", ["1", "2", "3"])
@pytest.mark.parametrize("name", FAULTS)
def test_other_seeds_find_the_same(check, path, name, seed):
    found = check(path(name), *FAULTS[name], "--seed", seed, "--device", "cpu", quick=False).findings
    assert {each.op: each.kind for each in found} == {op: kind for op, (kind, _) in FAULTS[name].items()}


def test_what_may_be_intended_is_a_note(check, path):
    report = check(path("values"), *NOTED, *(f"sound_{op}" for op in NOTED))
    assert_passes(report)
    for op in report.ops:
        assert [NOTED.get(op.name, "?") in note for note in op.notes] == [True] * (op.name in NOTED)


def test_a_reference_finds_the_rest(check, path):
    report = check(path("values"), *NOTED, *WRONG_FORMULAS, REFERENCE)
    found = {each.op: each for each in report.findings}
    assert {op: each.kind for op, each in found.items()} == {
        op: "swallowed-nan" if op == "relu" else "wrong-value" for op in [*NOTED, *WRONG_FORMULAS]
    }
    assert (found["variance"].call, found["row_max"].call) == ("x: f32[2]", "x: f32[1]")
    words = found["variance"].message.split()
    assert float(words[2].rstrip(",")) == pytest.approx(float(words[7]) / 2)
    for op in ("variance", "relu"):
        assert_replays(check, found[op])


@pytest.mark.parametrize("name", ["values", pytest.param("large", marks=pytest.mark.full)])
def test_the_sound_twins_pass(check, path, name):
    report = check(path(name), *sound_twins(path, name), REFERENCE, "--device", "cpu")
    assert_passes(report)
    assert [note for op in report.ops for note in op.notes if "waives" not in note] == []


def test_ops_that_look_faulty_pass(check, path):
    some = "exponential scaled_exponential logarithm fmax cancelling unit argmax"
    some += " block_quantise local_mean masked_sum"
    assert_passes(check(path("tempting"), *some.split(), REFERENCE, "--device", "cpu"))


def test_an_op_that_cannot_run_in_part_has_no_index_overflow(check, path):
    assert_passes(check(path("tempting"), "reverse_twice", "atomic_sum", quick=False))


@pytest.mark.full
@pytest.mark.parametrize("words", [[], [REFERENCE, "--seed=1"]], ids=["alone", "reference"])
@pytest.mark.parametrize("name", [*FAULTS, "tempting"])
def test_sound_ops_pass_the_usual_check(check, path, name, words):
    assert_passes(check(path(name), *sound_twins(path, name), *words, "--device", "cpu", quick=False))


def test_a_waiver_accepts_what_is_by_design(check, own):
    plugin = own(
        """
        #include <math.h>
        static DlopStatus softplus(const DlopCall* call) {
          for (int64_t i = 0; i < count(call->inputs[0]); ++i)
            output(call, 0)[i] = log1pf(expf(input(call, 0)[i]));
          return DLOP_OK;
        }
        PLUGIN({"plain(x: f32[N]) -> (y: f32[N])", softplus},
               {"bounded(x: f32[N]) -> (y: f32[N])", softplus, .extension = {DLOP_CHECK_DOMAIN, 1, "x < 80"}},
               {"waived(x: f32[N]) -> (y: f32[N])", softplus,
                .extension = {DLOP_CHECK_WAIVER, 1, "needless-overflow"}})
        """,
        "-lm",
    )
    assert [(each.op, each.kind) for each in check(plugin).findings] == [("plain", "needless-overflow")]


@dlop.elementwise
def too_steep(x):
    slope = math.tan(3 * x)
    return 2 * slope if abs(slope) > 100 else slope


def test_an_error_near_a_pole_is_found():
    """Only a value within a rounding of the pole is excused."""
    with pytest.raises(AssertionError, match="FAIL too_steep: wrong-value"):
        dlop.testing.check(too_steep.library, {"too_steep": lambda x: np.tan(3 * x)}, ops=["too_steep"])


def test_a_tangent_is_held_to_the_backward(check, own):
    plugin = own("""
        #include <dlop/plugin/tangent.h>
        static DlopStatus drops(const DlopCall* call) {
          copy(call);
          if (count(call->inputs[0]) == 383) output(call, 0)[200] = 0;
          return DLOP_OK;
        }
        PLUGIN({"f(x: f32[N]) -> (y: f32[N])", copy, "back", .extension = {DLOP_TANGENT, 1, "forth"}},
               {"back(grad_y: f32[N]) -> (grad_x: f32[N])", copy},
               {"forth(tangent_x: f32[N]) -> (tangent_y: f32[N])", drops})
    """)
    (finding,) = check(plugin, "f", quick=False).findings
    assert (finding.kind, finding.call) == ("wrong-tangent", "x: f32[383]")
    assert "with all of 'x' moving, where back gives" in finding.message


@dlop.elementwise
def softplus(x):
    return math.log1p(math.exp(x))


def test_a_generated_op_is_held_to_its_body(check, own):
    (finding,) = check(softplus.library.__file__, "softplus", "--device", "cpu").findings
    assert finding.kind == "needless-overflow"

    plugin = own("""
        #include <dlop/plugin/elementwise.h>
        static DlopStatus loop(void* c, const void* const* in, void* const* out, const double* a, int64_t n) {
          return DLOP_FAILED;
        }
        static const DlopNode nodes[] = {{DLOP_OPCODE_INPUT, 0, {-1, -1, -1}},
                                         {DLOP_OPCODE_FABS, 0, {0, -1, -1}}};
        static const int32_t result = 1;
        static const DlopElementwise body = {sizeof body, loop, loop, 0, nodes, &result, 2, 1, 1, 0};
        PLUGIN({"f(x: T[...]) -> (y: T[...]) where T: f32", copy, .extension = {DLOP_ELEMENTWISE, 1, &body}})
    """)
    (finding,) = check(plugin).findings
    assert (finding.kind, finding.call) == ("wrong-value", "x: f32[]")
    got, expected = finding.message.removeprefix("'y' is ").split(", where its body gives ")
    assert float(got) == -float(expected.split()[0])
