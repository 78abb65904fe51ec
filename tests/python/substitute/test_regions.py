"""Spellings that must be found, and near misses that must stay."""

# ruff: noqa: E501 (a table has one case on each line)

import math
import re

import pytest
import torch
from substitution import assert_same, dented_silu, gelu, quick_gate, ran, shrunk_square, timid_sigmoid
from torch.nn import functional as F

import dlop

full = pytest.mark.full
X, W = (3, 5, 16), (16,)


def rms(x, eps=1e-5):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def standardised(x, unbiased=False):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, unbiased=unbiased) + 1e-12).sqrt()


def by_hand_softmax(x):
    grown = (x - x.max(-1, keepdim=True).values.detach()).exp()
    return grown / grown.sum(-1, keepdim=True)


def shifted_loss(h, w, labels):
    logits = F.linear(h, w)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels[..., 1:].reshape(-1), ignore_index=3)


def added_norm(x, residual, w):
    total = residual + x
    return total, w * rms(total)


def norm_with_its_variance(x, w):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 1e-5) * w, variance


def written_between(a, b):
    a = a.clone()
    gate = F.silu(a)
    a.view(-1).add_(1)
    return gate * b, a


def hooked(a, b):
    gate = F.silu(a)
    gate.register_hook(lambda grad: 2 * grad)
    return gate * b


def switched_off(a, b):
    with torch.no_grad():
        gate = a.sigmoid()
    return a * gate * b


class SteepSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        return grad


def make(shapes, dtype=torch.float32, grad=True, rows=0):
    """A shape in a list is of labels. `rows` is added to the sizes that are 3 or 5."""
    torch.manual_seed(0)
    sizes = [[size + rows * (size in (3, 5)) for size in shape] for shape in shapes]
    return [
        torch.randint(0, 7, size)
        if isinstance(shape, list)
        else torch.randn(size, dtype=dtype, requires_grad=grad)
        for shape, size in zip(shapes, sizes, strict=True)
    ]


@pytest.fixture
def op(plugin):
    def find(name):
        return (
            getattr(plugin(name.partition(".")[0]), name.partition(".")[2]) if isinstance(name, str) else name
        )

    return find


def case(name, *values, marks=(), **settings):
    return pytest.param(*values, settings, id=name, marks=marks)


BF16, NO_GRAD = {"dtype": torch.bfloat16}, {"grad": False}
FOUND = [
    case("one node", "llm.rms_norm", lambda x, w: F.rms_norm(x, W, w, 3e-4), [X, W], {"eps": 3e-4}),
    case("a norm's norm", "llm.rms_norm", lambda x, w: w * x / (x.norm(dim=-1, keepdim=True) ** 2 / x.shape[-1] + 1e-8).sqrt(), [X, W], {"eps": 1e-8}, marks=full),
    case("no eps", "llm.rms_norm", lambda x, w: x / x.square().mean(-1, True).sqrt() * w, [X, W], {"eps": 0}, marks=full),
    case("casts", "llm.rms_norm", lambda x, w: w * rms(x.float()).type_as(x), [X, W], {"eps": 1e-5}, **BF16),
    case("one plus", "llm.rms_norm", lambda x, w: (rms(x.float()) * (1 + w.float())).type_as(x), [X, W], {"eps": 1e-5}, marks=full, **BF16),
    case("f16", "llm.rms_norm", lambda x, w: w * rms(x.float()).half(), [X, W], {"eps": 1e-5}, marks=full, dtype=torch.half),
    case("f64", "llm.rms_norm", lambda x, w: w * rms(x), [X, W], {"eps": 1e-5}, marks=full, dtype=torch.double),
    case("opaque", "opaque.norm", lambda x, w: rms(x.transpose(0, 1), 0.01) * w, [X, (1, 1, 16)], {"eps": 0.01}),
    case("layer norm", "llm.layer_norm", lambda x, w, b: b + standardised(x) * w, [X, W, W], {"eps": 1e-12}, marks=full),
    case("softmax", "llm.softmax", by_hand_softmax, [X], {}),
    case("bare softmax", "llm.softmax", lambda x: x.exp() / x.exp().sum(-1, True), [X], {}, marks=full),
    case("a constant tensor", gelu, lambda x: x * (torch.tensor(8 / math.pi).sqrt() * (x + 0.044715 * x**3)).sigmoid(), [X], {}, marks=full),
    case("chunks", "llm.swiglu", lambda x: (lambda up, gate: up * gate * gate.sigmoid())(*x.chunk(2, -1)), [X], {}, marks=full),
    case("detached after", "llm.swiglu", lambda a, b: (F.silu(a) * b).detach(), [X, X], {}, marks=full),
    case("viewed after", "llm.rope", lambda x, c, s: turned(x.transpose(1, 2), c, s).transpose(1, 2).view(-1), [(3, 5, 2, 16), (5, 16), (5, 16)], {}),
    case("two nodes", "llm.cross_entropy", lambda z, y: F.nll_loss(z.log_softmax(1), y, reduction="sum"), [(5, 16), [5]], {"ignore": -100}, marks=full),
    case("shifted", "llm.linear_cross_entropy", shifted_loss, [X, (11, 16), [3, 5]], {"ignore": 3}),
    case("transposed weight", "gemm_relu.gemm_relu", lambda x, w, b: F.linear(x, w, b).relu(), [X, (16, 16), W], {}),
    case("a convolution", "conv_relu.conv_relu", lambda x, w, b: F.conv2d(x, w, b, padding=1).relu(), [(2, 4, 8, 8), (6, 4, 4, 4), (6,)], {"stride": 1, "padding": 1, "groups": 1}, marks=full),
    case("gelu", gelu, tanh_gelu, [X], {}, marks=full),
    case("gelu's node", gelu, lambda x: F.gelu(x, approximate="tanh"), [X], {}, marks=full, **BF16),
    case("a clamp", shrunk_square, lambda x: x.clamp(-2.5, 2.5) ** 2 * (x * x - 6.25), [X], {"limit": 2.5}, **NO_GRAD),
    case("an int and a bool", "opaque.power", lambda x: -(x**3), [X], {"n": 3, "negate": True}, **NO_GRAD),
    case("two results", "opaque.add_norm", added_norm, [X, X, W], {"eps": 1e-5}, **NO_GRAD),
    case("side by side", "opaque.turn_both", lambda q, k, c, s: (turned(q, c, s), turned(k, c, s)), [X, X, (5, 16), (5, 16)], {}, marks=full, **NO_GRAD),
]  # fmt: skip


@pytest.mark.parametrize(("name", "function", "shapes", "attributes", "settings"), FOUND)
def test_a_spelling_is_found(op, name, function, shapes, attributes, settings):
    ours = dlop.torch.substitute(function, op(name))
    _, calls = ran(ours, *make(shapes, **settings))
    assert calls == {op(name).__name__: 1}, dlop.torch.report(ours)
    assert [site.attributes for site in dlop.torch.report(ours).sites] == [attributes]
    tolerance = {torch.bfloat16: 3e-2, torch.half: 4e-3, torch.double: 1e-13}.get(settings.get("dtype"), 2e-5)
    for rows in 0, 4:
        assert_same(ours, function, make(shapes, rows=rows, **settings), tolerance=tolerance)


STAYING = [
    case("a constant", gelu, lambda x: tanh_gelu(x, 0.044715 * 1.001), [X], "results differ on ordinary"),
    case("a constant in bf16", gelu, lambda x: tanh_gelu(x, 0.044715 * 1.001), [X], "differ in f32", **BF16),
    case("the other gelu", gelu, F.gelu, [X], "results differ on ordinary", marks=full),
    case("eps outside", "llm.rms_norm", lambda x, w: x / (x.square().mean(-1, True).sqrt() + 1e-9) * w, [X, W], "inputs of about"),
    case("unbiased", "llm.layer_norm", lambda x, w, b: standardised(x, True) * w + b, [(3, 4096), (4096,), (4096,)], "results differ", marks=full),
    case("a far clamp", "llm.softmax", lambda x: (lambda e: e / e.sum(-1, True))((x - x.amax(-1, True)).exp().clamp(min=1e-4)), [X], "results differ", marks=full),
    case("a clamp in the tail", "llm.swiglu", lambda a, b: a * a.clamp(min=-30).sigmoid() * b, [X, X], "one is 0 where"),
    case("a floor", "llm.softmax", lambda x: (lambda e: e / e.sum(-1, True))((x - x.amax(-1, True)).exp() + 1e-15), [X], "one is 0 where"),
    case("a floor in the op", timid_sigmoid, torch.sigmoid, [X], "one is 0 where", marks=full),
    case("a far branch", gelu, lambda x: 0.5 * x * (1 + torch.where(x > 1e25, 0, (0.7978845608 * (x + 0.044715 * x**3)).tanh())), [X], "its gt|results differ"),
    case("a smooth change far out", "llm.swiglu", lambda a, b: a * (a / (1 + (a / 1e9 / 1e9 / 1e9) ** 16)).sigmoid() * b, [X, X], "about 1e\\+30"),
    case("a narrow branch", "llm.swiglu", lambda a, b: a * torch.where((3 * a - 1.7).abs() < 1e-5, 0, a.sigmoid()) * b, [X, X], "results differ"),
    case("a narrower one", "llm.swiglu", lambda a, b: a * torch.where((a.exp() - 1.7) ** 2 < 1e-12, 0, a.sigmoid()) * b, [X, X], "each branch of its lt"),
    case("one point", "llm.swiglu", lambda a, b: a * a.sigmoid().masked_fill(a == 0.3, 0) * b, [X, X], "results differ", marks=full),
    case("two narrow branches", "llm.swiglu", lambda a, b: a * (a.sigmoid() + (1e-3 - (a.exp() - 1.3).abs()).relu() * (1e-3 - (b.exp() - 2.9).abs()).relu() * 1e6) * b, [X, X], "each branch|differ", marks=full),
    case("a smooth bump", "llm.swiglu", lambda a, b: a * (a.sigmoid() + (-(((a - 2.2) * 1e5) ** 2)).exp()) * b, [X, X], "results differ at", marks=full),
    case("a bump in a computed value", "llm.rms_norm", lambda x, w: (lambda v: x * (v + 1e-5 + v * (-(((v - 3.3) * 1e5) ** 2)).exp()).rsqrt() * w)(x.square().mean(-1, True)), [X, W], "where its sub gives 0"),
    case("a dent in the op", dented_silu, F.silu, [X], "results differ at"),
    case("an axis", "llm.softmax", lambda x: x.softmax(0), [(8, 8)], "results differ on ordinary"),
    case("a size as a number", "llm.rms_norm", lambda x, w: x * (x.square().sum(-1, True) / 16 + 1e-5).rsqrt() * w, [X, W], "its 16 is a constant"),
    case("a size's slow effect", "llm.rms_norm", lambda x, w: x * (x.square().mean(-1, True) * (1 + 1e-10 * x.shape[0] ** 2) + 1e-5).rsqrt() * w, [X, W], "inputs of shapes"),
    case("a position's slow effect", "llm.swiglu", lambda a, b: a * (a + 1e-10 * torch.arange(a.shape[1])[:, None] ** 2).sigmoid() * b, [X, X], "inputs of shapes", marks=full),
    case("a fixed bound", "llm.rms_norm", lambda x, w: x * (x[..., :500].square().mean(-1, True) + 1e-5).rsqrt() * w, [X, W], "inputs of shapes"),
    case("a size's formula", "llm.rms_norm", lambda x, w: x * (x.square().mean(-1, True) + 1e-5 + x.shape[0] // 300).rsqrt() * w, [X, W], "inputs of shapes", marks=full),
    case("a detach", "llm.swiglu", lambda a, b: a * a.sigmoid().detach() * b, [X, X], "gradients of 'gate' differ"),
    case("no grad", "llm.swiglu", switched_off, [X, X], "differ", marks=full),
    case("its own backward", "llm.swiglu", lambda a, b: a * SteepSigmoid.apply(a) * b, [X, X], "differ", marks=full),
    case("a hook", "llm.swiglu", hooked, [X, X], "", marks=full),
    case("smoothing", "llm.cross_entropy", lambda z, y: F.cross_entropy(z, y, label_smoothing=1e-3), [(5, 16), [5]], "results differ", marks=full),
    case("nan", "opaque.relu_squared", lambda x: x.relu() ** 2, [X], "has nan", **NO_GRAD),
    case("a hasty op", "opaque.hasty_standardise", standardised, [X], "results differ", **NO_GRAD),
    case("rounding on purpose", "llm.swiglu", lambda a, b: F.silu(a).half().float() * b, [X, X], "rounds an intermediate", marks=full),
    case("read outside", "llm.rms_norm", norm_with_its_variance, [X, W], "needs the result of its mean"),
    case("a view of a shared result", timid_sigmoid, lambda x: (lambda y: y[..., None] * y[:, :, None, :1])(x.sigmoid()), [X], "one is 0 where"),
    case("random", "llm.swiglu", lambda a, b: F.dropout(F.silu(a), 1e-9) * b, [X, X], "the dropout before it, which draws random numbers"),
    case("in place", "llm.swiglu", lambda a, b: F.silu(2 * a, inplace=True) * b, [X, X], "the silu before it, which writes in place", marks=full),
    case("written", "llm.swiglu", written_between, [X, X], "writes the tensor that would be 'gate'", **NO_GRAD),
    case("no kernel", "opaque.norm", lambda x, w: w * rms(x), [X, W], "no kernel from f64, f64 to f64", dtype=torch.double),
    case("no kernel for the ends", "opaque.norm", lambda x, w: w * rms(x.float()).bfloat16(), [X, W], "no kernel from", **BF16),
    case("no backward", "opaque.add_norm", added_norm, [X, X, W], "no backward for 'x'"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "function", "shapes", "why", "settings"), STAYING)
def test_a_near_miss_stays(op, name, function, shapes, why, settings):
    ours = dlop.torch.substitute(function, op(name))
    inputs = make(shapes, **settings)
    assert ran(ours, *inputs)[1] == {}, dlop.torch.report(ours)
    assert_same(ours, function, inputs, tolerance=0)
    (miss,) = dlop.torch.report(ours).misses.values()
    assert re.search(why, miss.why), miss


def test_a_slope_that_differs_at_a_boundary_counts_only_where_a_gradient_is_needed(op):
    def function(x, w):
        return torch.maximum(x @ w, torch.zeros(()))  # its slope at 0 is 0.5, and that of the op is 0

    ours, shapes = dlop.torch.substitute(function, op("gemm_relu.gemm_relu")), [X, (16, 8)]
    assert ran(ours, *make(shapes))[1] == {}
    assert "the gradients of" in dlop.torch.report(ours).misses["gemm_relu"].why
    assert ran(ours, *make(shapes, grad=False))[1] == {"gemm_relu": 1}


@pytest.mark.parametrize(
    "guarded",
    [lambda p: (p + 1e-12).log(), lambda p: (1 - p.clamp(max=1 - 1e-7)).log()],
    ids=["add", "clamp"],
)
def test_a_guard_that_does_less_than_a_rounding_stays_after_the_op(op, guarded):
    def function(x):
        return guarded(x.softmax(-1))

    ours, x = dlop.torch.substitute(function, op("llm.softmax")), 500 * torch.eye(16)[:5]
    assert ran(ours, x)[1] == {"softmax": 1}
    assert ours(x).isfinite().all()
    assert_same(ours, function, [x])


def test_the_nearest_miss_is_a_whole_formula_and_names_a_rival_only_if_it_would_pass(op):
    def function(x, w):
        return w * x * (x.square().mean(-2, True) + 1e-5).rsqrt()

    ours = dlop.torch.substitute(function, op("llm.rms_norm"))
    ours(*make([X, W]))
    assert "mean" in dlop.torch.report(ours).misses["rms_norm"].operations

    ours = dlop.torch.substitute(lambda a, b: a * (1.001 * a).sigmoid() * b, [op("llm.swiglu"), quick_gate])
    ours(*make([X, X]))
    assert dlop.torch.report(ours).counts == {"quick_gate": 1}
    assert "results differ" in dlop.torch.report(ours).misses["swiglu"].why


def test_a_site_has_the_callers_line_and_the_latest_attributes(op):
    ours = dlop.torch.substitute(lambda x, w, eps: F.rms_norm(x, W, w, eps), op("llm.rms_norm"))
    for eps in 1e-5, 0.5, 1e-3:
        ours(*make([X, W]), eps)
        (site,) = dlop.torch.report(ours).sites
        assert site.attributes == {"eps": eps}
        assert site.where.startswith("test_regions.py:")


def test_sizes_that_the_op_refuses_or_that_take_another_branch_are_traced_anew(op):
    def function(x, w):
        return w * (rms(x) if x.shape[0] < 6 else x / x.abs().mean(-1, keepdim=True))

    ours = dlop.torch.substitute(function, op("opaque.norm"))
    for rows, length, calls in (3, 16, {"norm": 1}), (7, 16, {}), (4, 24, {"norm": 1}), (3, 18, {}):
        inputs = make([(rows, length), (length,)])
        assert ran(ours, *inputs)[1] == calls
        assert_same(ours, function, inputs)


def test_halves_that_differ_in_an_odd_row_serve_only_even_ones(op):
    ours = dlop.torch.substitute(turned, op("llm.rope"))
    for length, calls in (16, {"rope": 1}), (20, {"rope": 1}), (15, {}):
        inputs = make([(3, length)] * 3)
        assert ran(ours, *inputs)[1] == calls
        assert_same(ours, turned, inputs)


def test_the_larger_region_wins_unless_the_logits_are_read(plugin):
    def function(h, w, labels, gives_logits):
        logits = h @ w.T
        return F.cross_entropy(logits, labels), logits if gives_logits else h

    ours, inputs = dlop.torch.substitute(function, plugin("llm")), make([(5, 16), (11, 16), [5]])
    assert ran(ours, *inputs, True)[1] == {"cross_entropy": 1}
    assert "needs the result of its matmul" in dlop.torch.report(ours).misses["linear_cross_entropy"].why
    assert ran(ours, *inputs, False)[1] == {"linear_cross_entropy": 1}
    only_fused = dlop.torch.substitute(function, plugin("llm"))
    only_fused(*inputs, False)
    assert "that linear_cross_entropy has taken" in dlop.torch.report(only_fused).misses["cross_entropy"].why
    for ignored in slice(1, 3), slice(None):
        inputs[2][ignored] = -100
        assert_same(ours, function, [*inputs, False])
