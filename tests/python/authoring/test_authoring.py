import re

import numpy as np
import philox_reference as reference
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from toolchain import PLUGINS, build
from torch.testing import assert_close

import dlop


@pytest.fixture(scope="module")
def lib(plugin):
    return plugin("authoring")


@pytest.fixture(scope="module")
def helpers(plugin):
    return plugin("authoring_helpers")


def f32(*values):
    return np.array(values, np.float32)


def text(array):
    return array.tobytes().decode().strip()


def test_attributes_of_every_type(lib):
    assert text(lib.attributes()) == '-3 100.000000 0.250000 no a, ") f32 |'
    given = lib.attributes(
        i=2**40, f=1.5, b=True, s="mean", t="u16", ints=[4, -5], fs=[0.5], bs=[True, False], ss=["é", "z"]
    )
    assert text(given) == "1099511627776 1.500000 0.250000 yes MEAN u16 | 4 -5 0.500000 yes no é z"


def test_a_kernel_passes_attributes_of_every_type(lib):
    assert text(lib.relay_attributes()) == "7 0.500000 0.250000 yes sum bf16 | 1 2 1.500000 yes no p q"


def test_optional_arguments(lib):
    assert [y.tolist() for y in lib.affine(f32(1, 2))] == [[2, 4], [1, 2]]
    assert lib.affine(f32(1, 2), f32(10, 20))[0].tolist() == [12, 24]


def test_a_kernel_calls_other_ops(lib):
    assert lib.relay(f32(1, 2)).tolist() == [4, 8]
    assert lib.relay(f32(1, 2), f32(10, 20)).tolist() == [14, 28]


def test_a_doc_string_is_copied(lib):
    assert "Doubles x, and then shifts it." in lib.affine.__doc__


def test_variadic_arguments(lib):
    count, ys = lib.scale_each(np.array(3, np.float32), [f32(1), f32(), f32(2, 3)])
    assert (count, [y.tolist() for y in ys]) == (3, [[3], [], [6, 9]])


def test_a_mutable_input(lib):
    x = np.arange(6, dtype=np.int32)
    lib.increment(x[::2])
    assert x.tolist() == [1, 1, 3, 3, 5, 5]


def test_outputs_that_share_a_data_dependent_size(lib):
    values, lengths = lib.runs(np.array([5, 5, 1, 5, 5, 5], np.int32))
    assert (values.tolist(), lengths.tolist()) == ([5, 1, 5], [2, 1, 3])


def test_a_view_needs_no_kernel(lib):
    x = np.ones((2, 3))
    assert lib.flatten(x).shape == (6,)
    assert np.shares_memory(lib.flatten(x), x)


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_16_bit_floats_convert_as_pytorchs_do(lib, name, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    wide = lib.cast(every, to="f32")
    # Each value, each tie between two, the floats on either side of those, and floats of every size.
    ties = wide[:-1] / 2 + wide[1:] / 2
    marks = torch.cat([wide, ties, torch.tensor([65520.0, 2.0**-25])]).view(torch.int32)
    floats = torch.cat([marks - 1, marks, marks + 1, torch.arange(-(2**31), 2**31, 40961).int()]).view(
        torch.float32
    )
    for got, expected in [(wide, every.float()), (lib.cast(floats, to=name), floats.to(dtype))]:
        assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.signbit() | got.isnan(), expected.signbit() | got.isnan())


@pytest.mark.parametrize(
    "name",
    [
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *(
            "bool",
            "float16",
            "bfloat16",
            "float32",
            "complex64",
            "complex128",
            "float8_e4m3fn",
            "float8_e5m2",
        ),
    ],
)
def test_every_dtype_has_its_cpp_type(lib, name):
    x = torch.tensor([0, 9, 0, 9, 3]).to(getattr(torch, name))
    assert lib.reverse(x[::2]).tolist() == x.tolist()[::-2]


def test_a_dtype_that_dispatch_lacks_is_refused(lib):
    with pytest.raises(dlop.Error, match="reverse: the kernel has no code for f64"):
        lib.reverse(np.ones(2))


def test_state_lasts_between_calls(lib):
    calls, device = lib.count_calls()
    assert lib.count_calls().tolist() == [calls + 1, device] == [calls + 1, 1]


def test_a_state_that_throws_fails_the_call(lib):
    for _ in range(2):
        with pytest.raises(dlop.Error, match="bad_state: no state today"):
            lib.bad_state()


def test_the_kernel_is_chosen_by_device(lib):
    assert (lib.per_device(), lib.two_devices(), lib.raw()) == (2, 3, 4)
    with pytest.raises(dlop.Error, match=r"(?i)elsewhere: .*cpu"):
        lib.elsewhere()


@pytest.mark.parametrize(("n", "grain"), [(0, 1), (1, 8), (1000, 1), (1001, 64)])
def test_parallel_for_visits_each_item_once(lib, n, grain):
    assert lib.visit(n=n, grain=grain).tolist() == [1] * n


def test_a_random_key_gives_each_form_of_number(lib):
    dlop.seed(11)
    bits, uniform, normal = lib.numbers(begin=5, count=300)
    draws = [reference.bits(11, 0, 5, 300, draw) for draw in range(4)]
    assert_array_equal(bits, [draws[0]] * 2)
    assert_array_equal(uniform, [reference.uniform(draws[1])] * 2)
    assert_allclose(normal, [reference.normal(draws[2], draws[3])] * 2, rtol=0, atol=5e-6)


THROWN = {
    "fail": "7 is too odd",
    "runtime_error": "100% broken %s",
    "42": "threw something that is not a std::exception",
    "bad_alloc": "out of memory",
}
MISTAKES = {
    "dtype": "the kernel asked for f64 data from a tensor of f32",
    "absent": "the kernel used an optional argument that is absent",
    "dimension": "dimension 1 is out of range: there are 1",
    "reshape": "the kernel reshaped 4 elements to a shape of 3",
    "slice": "the kernel sliced [1, 9) from a dimension of 4",
    "random": "the kernel asked for random numbers, but the op has no draws()",
    "identity": "the kernel asked for the identity of a tensor that nobody vouches for",
    "workspace": "the kernel asked for a workspace of -1 items",
    "helper": "gemm",
    "call": "nowhere",
}


@pytest.mark.parametrize(
    ("how", "in_parallel"), [(how, False) for how in THROWN | MISTAKES] + [(how, True) for how in THROWN]
)
def test_a_failure_names_the_op_and_the_next_call_works(lib, how, in_parallel):
    x = f32(1, 2, 3, 4)
    with pytest.raises(dlop.Error, match="misbehave: .*" + re.escape((THROWN | MISTAKES)[how])):
        lib.misbehave(x, how=how, in_parallel=in_parallel)
    assert_array_equal(lib.misbehave(x, how="well", in_parallel=in_parallel), x)


def test_inference_gives_shape_and_dtype(lib):
    x = np.ones((2, 3), np.int16)
    assert_array_equal(lib.tiled_zeros(x, times=[2, 5]), np.zeros((4, 15), np.int16), strict=True)
    assert_array_equal(lib.tiled_zeros(x, f32(1), times=[1, 2]), np.zeros((2, 6), np.float32), strict=True)
    with pytest.raises(dlop.Error, match="tiled_zeros: 'times' needs one item for each dimension"):
        lib.tiled_zeros(x, times=[2])


@pytest.mark.parametrize("own", [0, 3, 5], ids=["by the host", "by the layer", "by the layer, of 5"])
@pytest.mark.parametrize("a", [2, 3, 7])
def test_arithmetic_on_sizes_is_pythons(lib, a, own):
    b = own or 3
    sizes = (a + b, a * b, 20 - a, (b - 4 * a) // b + 20, -a % b, min(a, b), max(a, b))
    got = lib.arithmetic([f32(1), np.ones(a - 1, np.float32)], own=own).shape
    assert got == (0, *sizes, a == b, a != b, a < b, a > b, a <= b)


def test_an_inference_callback_stays_symbolic(lib):
    tiled = lib.tiled_zeros.infer(("i16", ("N", 3)), ("f32", ("M",)), times=[2, 5])
    assert tiled == dlop.TensorType("f32", ("N * 2", 15))
    pair = [("f32", ("P",)), ("f32", ("Q",))]
    sizes = lib.arithmetic.infer(pair).shape
    for p, q in (1, 1), (1, 2), (3, 4):
        ran = lib.arithmetic([np.ones(p, np.float32), np.ones(q, np.float32)])
        assert tuple(eval(str(size), {"P": p, "Q": q}) for size in sizes) == ran.shape
    with pytest.raises(dlop.Error, match="arithmetic: inference needs a number for a size that is symbolic"):
        lib.arithmetic.infer(pair, own=3)


def test_arithmetic_on_sizes_is_guarded(lib):
    with pytest.raises(dlop.Error, match="arithmetic: the tensors need two elements between them"):
        lib.arithmetic([f32(1)])
    with pytest.raises(dlop.Error, match=r"arithmetic: a size is beyond 2\^62"):
        lib.arithmetic([f32(1, 2, 3)], own=2**62 - 5)


@pytest.mark.parametrize("shape", [(4, 3, 5), (2, 1, 1), (2, 0, 3)])
def test_views(helpers, shape):
    x = np.arange(np.prod(shape)).reshape(shape)[::-1]
    swapped, folded = helpers.views(x)
    assert_array_equal(swapped, np.roll(x, shape[0] // 2, axis=0))
    assert_array_equal(folded, x.transpose(1, 0, 2).reshape(-1, shape[2]))


def randn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def test_gemm_with_a_whole_epilogue(helpers):
    c, a, b, bias = randn((3, 5), (3, 4), (5, 4), (5,))
    expected = torch.tanh(0.5 * a @ b.T - 2 * c + bias)
    helpers.accumulate(c, a, b, bias, alpha=0.5, beta=-2)
    assert_close(c, expected)


@pytest.mark.parametrize("spatial", [1, 2, 3])
def test_conv_and_its_gradients(helpers, spatial):
    window = {"stride": [2, 1, 3][:spatial], "padding": [1], "dilation": [1, 2, 1][:spatial]}
    x, w, bias = (t.requires_grad_() for t in randn((2, 3, *[6] * spatial), (4, 3, *[2] * spatial), (4,)))
    y = getattr(torch, f"conv{spatial}d")(x, w, bias * 1 - bias.detach(), **window)
    (grad_y,) = randn(y.shape)
    expected = (y.detach(), *torch.autograd.grad(y, (x, w, bias), grad_y))
    assert_close(
        helpers.conv_passes(x.detach(), w.detach(), grad_y, **window), expected, atol=1e-4, rtol=1e-4
    )


def test_a_window_of_the_wrong_length_is_refused(helpers):
    with pytest.raises(dlop.Error, match="conv: stride has 4 values for 2 spatial dimensions"):
        helpers.conv_passes(*randn(*[(1, 1, 1, 1)] * 3), stride=[1] * 4, padding=[0], dilation=[1])


def test_an_activation_and_its_gradient(helpers):
    x, grad = randn((3, 9), (3, 9))
    assert_close(helpers.silu(x, grad), (torch.nn.functional.silu(x), torch.ops.aten.silu_backward(grad, x)))


def test_sum_and_read_back(helpers):
    assert helpers.total(np.arange(12, dtype=np.float32).reshape(3, 4)) == 66


@pytest.fixture(scope="module")
def misfit(tmp_path_factory):
    return build(PLUGINS / "authoring_misfit.cpp", tmp_path_factory.mktemp("misfit") / "misfit.so")


def must_take(name, needed, taken):
    return f"f: the kernel must take '{name}' as {needed}; it takes {taken}"


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("f(x: T[N]?, k: int) -> (y: f32[k])", must_take("x", "dlop::Optional<dlop::Input>", "dlop::Input")),
        ("f(x: T[N]+, k: int) -> (y: T[N])", must_take("x", "dlop::Variadic<dlop::Input>", "dlop::Input")),
        ("f(x: mut T[N], k: int) -> (y: T[N])", must_take("x", "dlop::Mutable", "dlop::Input")),
        ("f(x: csr T[M, N], k: int) -> (y: T[N])", must_take("x", "dlop::CsrInput", "dlop::Input")),
        ("f(x: T[N], z: bool[N], k: int) -> (y: T[N])", must_take("z", "dlop::Input", "nothing for it")),
        ("f(x: T[N], k: float) -> (y: T[N])", must_take("k", "double", "int64_t")),
        ("f(x: T[N], k: bool[] = [true]) -> (y: T[N])", must_take("k", "dlop::Bools", "int64_t")),
        ("f(x: T[N], k: int) -> (y: T[n <= N])", must_take("y", "dlop::DynamicOutput", "dlop::Output")),
        (
            "f(x: T[N], k: int) -> (y: row_sparse T[N, k])",
            must_take("y", "dlop::RowSparseOutput", "dlop::Output"),
        ),
        (
            "f(x: T[N]) -> (y: T[N])",
            "f: the kernel takes an extra int64_t, which the signature does not have",
        ),
        ("f(x: T[N], k: int) -> ()", "f: the kernel takes an extra dlop::Output"),
        (
            "f(x: T[N], k: int) -> (y: T[?])",
            "f: the inference callback must take 'k' as int64_t; it takes double",
        ),
        ("f(x: T[N", "expected"),
        ("runtime_error", "no ops today"),
        ("42", "threw something that is not a std::exception"),
    ],
)
def test_a_function_that_does_not_fit_fails_the_load(misfit, monkeypatch, signature, message):
    monkeypatch.setenv("MISFIT_SIGNATURE", signature)
    with pytest.raises(dlop.Error, match=re.escape(message)):
        dlop.library.load(misfit)
