"""Random arithmetic on positions and the length, inside a decoder. No step may be wrong."""

import itertools
import warnings

import numpy as np
import onnx
from hypothesis import event, given, settings
from hypothesis import strategies as st
from kv_cache.oracle import empty_cache, inject, session, step
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from dlop.onnx import UnsupportedModelError

LONGEST = 30
DECODER = """
<ir_version: 10, opset_import: ["": 18]>
decoder (int64[b, s] input_ids) => (float[b, s, 8] logits)
<int64 zero = {0}, int64 one = {1}, int64[1] zeros = {0}, int64[1] ones = {1}, int64[1] back = {-1},
 int64[1] far = {9999999999}, int64[1] far_back = {-9999999999}, int64 size = {61}, float small = {0.05},
 float masked = {-1e9}>
{
    x0 = Gather(embedding, input_ids)
    lengths = Shape<start = 1>(input_ids)
    length = Squeeze(lengths)
    index = Range(zero, length, one)
    column = Unsqueeze(index, ones)
    is_later = Greater(index, column)
    NODES
    real = Cast<to = 1>(RESULT)
    row = Mul(real, small)
    USE
    LAYERS
    logits = Identity(x3)
}
"""
USES = {
    "token": "wave = Sin(real) added = Unsqueeze(wave, ones) x1 = Add(x0, added) bias = Identity(small)",
    "key": "x1 = Identity(x0) bias = Identity(row)",
    "distance": "x1 = Identity(x0) own = Unsqueeze(row, ones) gap = Sub(own, row) bias = Abs(gap)",
}
LAYER = """
    t@ = Transpose<perm = [0, 2, 1]>(x@)
    s@ = MatMul(x@, t@)
    b@ = Add(s@, bias)
    m@ = Where(is_later, masked, b@)
    w@ = Softmax(m@)
    c@ = MatMul(w@, x@)
    x# = Add(x@, c@)
"""

# Each makes `$` from the vectors or scalars `A` and `B`, and the number `N`.
SPREAD = "$0 = Expand(A, lengths) "
OPERATIONS = [
    *(f"$ = {name}(A, B)" for name in ("Add", "Sub", "Mul", "Min", "Max")),
    *(f"$ = {name}(A, N)" for name in ("Add", "Sub", "Div", "Mod", "Min", "Max")),
    *(f"$ = {name}(A)" for name in ("Abs", "Neg", "Sign")),
    *(f"$0 = {name}(A, N) $ = Cast<to = 7>($0)" for name in ("Equal", "Less", "GreaterOrEqual")),
    *(f"$0 = {name}(A, B) $ = Cast<to = 7>($0)" for name in ("Equal", "Greater", "LessOrEqual")),
    "$0 = Greater(length, N) $ = Where($0, A, B)",
    "$0 = Less(A, N) $ = Where($0, index, B)",
    "$0 = Mod(A, size) $ = Gather(table, $0)",
    "$0 = Add(A, length) $1 = ReduceMin<keepdims = 0>($0) $2 = Sub($1, length) $ = Range($2, $1, one)",
    *(SPREAD + f"$ = {name}<keepdims = 0>($0)" for name in ("ReduceMax", "ReduceMin", "ReduceSum")),
    *(SPREAD + f"$ = CumSum<reverse = {reverse}>($0, zero)" for reverse in (0, 1)),
    SPREAD + "$ = Gather($0, zero)",
    SPREAD + "$1 = Neg(one) $ = Gather($0, $1)",
    SPREAD + "$1 = Sub(length, one) $2 = Min($1, N) $ = Gather($0, $2)",
    SPREAD + "$ = Slice($0, back, far_back, zeros, back)",
    SPREAD + "$1 = Concat<axis = 0>(zeros, $0) $ = Slice($1, zeros, back)",
    SPREAD + "$1 = Concat<axis = 0>($0, zeros) $ = Slice($1, ones, far)",
    "$0 = Neg(lengths) $ = Slice(table, $0, far)",
    "$0 = Neg(lengths) $ = Slice(ramp, $0, far)",
    "$ = Slice(table, zeros, lengths)",
]
programs = st.lists(
    st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 3), st.integers(0, 9), st.integers(1, LONGEST - 3)),
    min_size=1,
    max_size=6,
)


def decoder(program, use):
    names, lines = ["index", "length"], []
    for number, (operation, first, second, constant) in enumerate(program):
        a, b = (names[-1 - back % len(names)] for back in (first // 2, second))
        names.append(f"v{number}_")
        words = {"(A": f"({a}", " A,": f" {a},", " B)": f" {b})", " N)": f" n{number})", "$": names[-1]}
        for word, name in words.items():
            operation = operation.replace(word, name)
        lines += [f"n{number} = Constant<value_int = {constant}>()", operation]
    parts = {
        "NODES": "\n".join([*lines, f"result = Expand({names[-1]}, lengths)"]),
        "RESULT": "result",
        "USE": USES[use],
        "LAYERS": "".join(LAYER.replace("@", str(n)).replace("#", str(n + 1)) for n in (1, 2)),
    }
    text = DECODER
    for word, part in parts.items():
        text = text.replace(word, part)
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    weights = {
        "embedding": random.standard_normal((97, 8), "f") / 2,
        "table": np.r_[np.zeros(12, np.int64), random.integers(9, size=37), np.zeros(12, np.int64)],
        "ramp": np.arange(61),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(*each[::-1]) for each in weights.items())
    return model


@settings(max_examples=100)
@given(programs, st.sampled_from(list(USES)), st.integers(1, LONGEST - 2))
def test_a_step_is_right_or_fails(program, use, prompt):
    model = decoder(program, use)
    try:
        with warnings.catch_warnings(record=True, action="always") as caveats:
            runner = session(inject(model))
    except UnsupportedModelError:
        event("refused")
        return
    plain, ids = session(model), np.random.default_rng(0).integers(97, size=(1, LONGEST))
    cache = empty_cache(runner, 1)
    for start, end in itertools.pairwise([0, *range(prompt, LONGEST + 1)]):
        try:
            logits, cache = step(runner, {"input_ids": ids[:, start:end]}, cache)
        except Fail as error:
            assert caveats and "The KV cache " in str(error)
            event("failed")
            return
        expected = plain.run(None, {"input_ids": ids[:, :end]})[0]
        np.testing.assert_allclose(logits, expected[:, start:], atol=5e-3)
    event("right")
