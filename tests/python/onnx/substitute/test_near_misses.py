"""Regions that agree with an op on ordinary inputs, or nearly, and must stay."""

import numpy as np
import pytest
from onnx_substitution import NORM, SWIGLU, operators, parsed, substituted

ROWS = "float[B, S, 16]"
PAIR = f"{ROWS} x, {ROWS} u"


def constant(name, value, kind="float"):
    return f" {name} = Constant <value = {kind} {{{value}}}> () "


def gated_by(lines):
    return SWIGLU.replace("gate = Sigmoid(x)", f"{lines} gate = Sigmoid(t)")


LENGTH = constant("one", 1, "int64") + "shape = Shape(x) length = Gather(shape, one)"
SWIGLUS = {
    "a constant that is 0.1% off": gated_by(constant("c", 1.001) + "t = Mul(x, c)"),
    "a distant clamp": SWIGLU.replace("silu = Mul(x,", constant("c", 1e4) + "t = Min(x, c) silu = Mul(t,"),
    "a clamp in the tail": gated_by(constant("c", -30) + "t = Max(x, c)"),
    "a factor that grows slowly with the length": gated_by(
        LENGTH + constant("c", 1e-12) + "n = Cast <to = 1> (length) m = Mul(n, n) e = Mul(m, c) t = Add(x, e)"
    ),
    "a narrow interval": gated_by(
        constant("low", 3.14159)
        + constant("high", 3.1416)
        + "a = Greater(x, low) b = Less(x, high) inside = And(a, b) n = Neg(x) t = Where(inside, n, x)"
    ),
    "a term that counts only at large scales": SWIGLU.replace(
        "silu = Mul(x,", constant("c", 1e-12) + "s = Mul(x, x) e = Mul(s, c) t = Add(x, e) silu = Mul(t,"
    ),
    "a factor that changes past a length": gated_by(
        LENGTH
        + constant("limit", 5000, "int64")
        + constant("a", 2)
        + constant("b", 1)
        + "long = Greater(length, limit) c = Where(long, a, b) t = Mul(x, c)"
    ),
    "a factor that steps with the length": gated_by(
        LENGTH
        + constant("block", 4096, "int64")
        + "n = Div(length, block) m = Add(n, one) c = Cast <to = 1> (m) t = Mul(x, c)"
    ),
    "a rounding to 16 bits": gated_by("h = Cast <to = 10> (x) t = Cast <to = 1> (h)"),
    "a cast to integers": gated_by(
        constant("c", 1e-6) + "s = Mul(x, c) i = Cast <to = 7> (s) f = Cast <to = 1> (i) t = Add(x, f)"
    ),
    "random numbers": gated_by("r = RandomNormalLike <scale = 1e-12> (x) t = Add(x, r)"),
    "dropout in training": gated_by(
        constant("p", 1e-9) + constant("on", 1, "bool") + "t = Dropout(x, p, on)"
    ),
}


def assert_stays(model, op):
    result, report = substituted(model, op)
    assert report.counts == {}
    assert operators(result) == operators(model)
    return report.misses[op.__name__].why


def test_the_region_that_these_vary_is_found(llm):
    model = parsed(gated_by(constant("c", 1) + "t = Mul(x, c)"), PAIR)
    assert substituted(model, llm.swiglu)[1].counts == {"swiglu": 1}


@pytest.mark.parametrize("name", SWIGLUS)
def test_nearly_swiglu(llm, name):
    assert_stays(parsed(SWIGLUS[name], PAIR), llm.swiglu)


@pytest.mark.parametrize(
    "body",
    [
        NORM.replace("sum = Add(mean, eps)", "sum = Max(mean, eps)"),
        NORM.replace("Add(mean, eps)", "Sqrt(mean)").replace("Sqrt(sum)", "Add(sum, eps)"),
        NORM.replace("[-1]", "[-2]"),
    ],
    ids=["a floor", "eps outside the root", "another axis"],
)
def test_nearly_a_norm(llm, body):
    square = "float[B, 16, 16]"
    assert "differ" in assert_stays(parsed(body, f"{square} x, float[16] w", f"{square} y"), llm.rms_norm)


def test_a_softmax_of_an_old_opset_spans_several_axes(llm):
    assert_stays(parsed("y = Softmax <axis = 1> (x)", f"{ROWS} x", opset=11), llm.softmax)


def test_a_sum_over_only_the_first_elements(llm):
    body = (
        constant("zero", 0, "int64[1]") + constant("end", 3000, "int64[1]") + constant("last", -1, "int64[1]")
    )
    body += """
        top = ReduceMax <axes = [-1]> (x)
        shifted = Sub(x, top)
        grown = Exp(shifted)
        some = Slice(grown, zero, end, last)
        total = ReduceSum(some, last)
        y = Div(grown, total)
    """
    tensors = "float[B, S] x", "float[B, S] y"
    assert_stays(parsed(body, *tensors), llm.softmax)
    assert substituted(parsed(body.replace("(some,", "(grown,"), *tensors), llm.softmax)[1].counts == {
        "softmax": 1
    }


def test_an_initializer_that_a_caller_may_override_is_no_attribute(llm):
    body = NORM.replace("eps = Constant <value = float {1e-5}> ()", "")
    assert_stays(
        parsed(body, f"{ROWS} x, float[16] w, float eps", eps=np.array(1e-5, np.float32)), llm.rms_norm
    )


def test_an_intermediate_value_is_an_output(llm):
    why = assert_stays(parsed(SWIGLU, PAIR, f"{ROWS} y, {ROWS} gate"), llm.swiglu)
    assert why == "something outside it needs the result of its Sigmoid"


def test_a_branch_reads_an_intermediate_value(llm):
    branches = f"""
        z = If(flag) <
            then_branch = a () => ({ROWS} p) {{ p = Neg(silu) }},
            else_branch = b () => ({ROWS} q) {{ q = Neg(x) }}
        >
    """
    assert_stays(parsed(SWIGLU + branches, f"{PAIR}, bool flag", f"{ROWS} y, {ROWS} z"), llm.swiglu)


def test_empty_tensors_vouch_for_no_op(llm):
    model = parsed(
        gated_by(constant("c", 2) + "t = Mul(x, c)"), "float[B, 0] x, float[B, 0] u", "float[B, 0] y"
    )
    assert_stays(model, llm.swiglu)
    assert substituted(parsed(NORM), llm.rms_norm, sizes={"B": 0})[1].counts == {}


def test_a_given_size_is_not_taken_for_a_fixed_one(llm):
    body = NORM.replace(
        "mean = ReduceMean <axes = [-1]> (square)",
        constant("last", -1, "int64[1]")
        + constant("n", 16)
        + "all = ReduceSum(square, last) mean = Div(all, n)",
    )
    assert substituted(parsed(body), llm.rms_norm)[1].counts == {"rms_norm": 1}
    model = parsed(body, "float[B, D] x, float[D] w", "float[B, D] y")
    assert substituted(model, llm.rms_norm, sizes={"D": 16})[1].counts == {}
