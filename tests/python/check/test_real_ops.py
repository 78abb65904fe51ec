"""Several lists, optional attributes, memory orders, writes with gradients and early gradients."""

import json
import shlex
import subprocess

import pytest

from dlop._checking.program import PROGRAM

# op -> the kind of finding, the smallest failing call, and a part of the message
FAULTS = {
    "first_size": (
        "out-of-bounds-read",
        "ws: f32[1], ws: f32[0], gs: f32[1], gs: f32[0]",
        "it reads byte 0 of 'ws[1]'",
    ),
    "first_dimension": ("unwritten-output", "xs: f32[1, 2]", "'ys[0]'[0, 1] is"),
    "one_batch": ("unwritten-output", ", ".join(["xs: f32[]"] * 65), "'ys[64]' is"),
    "never_empty": ("failure", "len(xs) = 0", "its kernel failed"),
    "two_parts": ("unwritten-output", "x: f32[], parts = 3", "'ys[2]' is"),
    "reads_none": ("crash", "x: f32[], mode = None", "SIGSEGV"),
    "only_none": ("failure", "x: f32[], n = 7", "its kernel failed"),
    "next_channel": ("out-of-bounds-read", "x: f32[1, 2, 2]", "it reads byte 16 of 'x'"),
    "trusts_like": ("false-strides", "x: f32[1, 2, 2]", "with 'x' channels-last"),
    "by_position": ("false-batch", "x: f32[17, 2]", "with 'x' transposed"),
    "after_write": ("wrong-gradient", "x: f32[1]", "after_write_backward gives"),
    "first_gradient": ("wrong-gradient", "xs: f32[0], xs: f32[1]", "gives 0 for 'xs[1]'[0]"),
    "other_gradient": ("false-optional", "x: f32[], w: f32[]", "with a gradient wanted only for 'w'"),
}


@pytest.mark.parametrize(
    "seed", ["0", *(pytest.param(str(seed), marks=pytest.mark.full) for seed in range(1, 8))]
)
def test_sound_ops_pass(check, plugin, seed):
    # `dot` tells which of its optional outputs it was given, which no sound op would.
    ops = [op.__name__ for op in plugin("real") if not op.__name__.startswith("dot")]
    report = check(plugin("real").__file__, *ops, "--seed", seed, "--device", "cpu")
    assert report.findings == []
    assert [op for op in report.ops if op.status != "passed"] == []
    assert [op.name for op in report.ops if op.notes] == ["columns"]


def test_a_fault_in_each_feature_is_found_and_replays(check, faulty):
    report = check(faulty("real"))
    assert {each.op: (each.kind, each.call) for each in report.findings} == {
        op: (kind, call) for op, (kind, call, _) in FAULTS.items()
    }
    for finding in report.findings:
        assert FAULTS[finding.op][2] in finding.message
        assert "--call" in finding.replay
        assert check(*shlex.split(finding.replay)[1:]).findings == [finding]


def bench(plugin, op, call):
    words = [PROGRAM, "--bench", "--json", plugin("real").__file__, op, "--call", call, "--threads", "1"]
    (entry,) = json.loads(subprocess.run(words, capture_output=True, text=True).stdout)
    return entry


@pytest.mark.parametrize(
    ("op", "given", "call", "size"),
    [
        ("sgd", "ws: [2], ws: [3], lr = 1", "ws: f32[2], ws: f32[3], gs: f32[2], gs: f32[3], lr = 1", 60),
        (
            "sgd_any",
            "len(gs) = 2, S = [2, 1], lr = 1",
            "ws: f32[2, 1], " * 2 + "gs: f32[2, 1], " * 2 + "lr = 1",
            48,
        ),
        ("chunk", "x: [6], parts = 3", "x: f32[6], parts = 3", 48),
        ("clamp", "x: [2], lo = 1, hi = None", "x: f32[2], lo = 1, hi = None", 16),
        ("sine_tangent", "x: [2]", "tangent_x: f32[2], x: f32[2]", 24),
    ],
)
def test_bench_makes_the_call_that_is_given(plugin, op, given, call, size):
    entry = bench(plugin, op, given)
    assert (entry["call"], entry["bytes"]) == (call, size)


@pytest.mark.parametrize(
    ("op", "given", "message"),
    [
        ("sgd", "ws: [2], ws: [3], gs: [2]", "all lists must have one length, here 2; got 1 for 'gs'"),
        ("sgd", "N = [1, 2], len(ws) = 3", "all lists must have one length, here 2; got 3 for 'ws'"),
        ("sgd", "len(ws) = 1001", "a list may have 1000 tensors here; got 1001"),
        ("mix", "len(scale) = 1", "expected the name of a list among the inputs"),
        ("decay", "lr = None", "expected a number"),
    ],
)
def test_a_call_that_cannot_be_is_refused(plugin, op, given, message):
    done = subprocess.run(
        [PROGRAM, plugin("real").__file__, op, "--call", given], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def test_a_sample_may_have_none_and_an_empty_list(check, own):
    plugin = own("""
        static DlopStatus f(const DlopCall* call) {
          *output(call, 0) = 0;
          return call->num_inputs == 1 && call->attrs[0].type == 0 ? DLOP_FAILED : DLOP_OK;
        }
        PLUGIN({"f(xs: f32[each N]*, k: f32[1], n: int? = 1) -> (y: f32[])", f,
                .extension = {DLOP_CHECK_SAMPLE, 1, "len(xs) = 0, k: [1] = [5], n = None"}})
    """)
    assert [each.call for each in check(plugin).findings] == ["k: f32[1] = [5], len(xs) = 0, n = None"]
