import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close

import dlop


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def test_gradcheck(ops):
    def dropout(x):
        torch.manual_seed(1)
        return ops("dropout").dropout(x, 0.3)

    assert gradcheck(ops("basics").square, leaf(2, 3), check_batched_grad=True)
    assert gradcheck(
        ops("gemm_relu").gemm_relu, (leaf(2, 3, 4), leaf(4, 2), leaf(2)), check_batched_grad=True
    )
    assert gradcheck(ops("gemm_relu").gemm_relu, (leaf(3, 4).detach(), leaf(4, 2)))
    assert gradcheck(ops("conv_relu").conv_relu, (leaf(1, 4, 4, 4), leaf(2, 2, 3, 3), leaf(2), 2, 1, 2))
    assert gradcheck(dropout, leaf(9))


def test_layers_match_pytorch(ops):
    x, w, bias = (leaf(*shape, dtype=torch.float32) for shape in [(2, 3, 8, 8), (4, 3, 3, 3), (4,)])
    ours, theirs = ops("conv_relu").conv_relu(x, w, bias, padding=1), F.conv2d(x, w, bias, padding=1).relu()
    upstream = torch.randn_like(ours)
    assert_close(ours, theirs)
    assert_close(
        grad(ours, (x, w, bias), upstream), grad(theirs, (x, w, bias), upstream), atol=1e-4, rtol=1e-4
    )


def test_a_broadcast_input_gets_a_summed_gradient(ops):
    x, w = leaf(2, 1, 3, dtype=torch.float32), leaf(4, 1, dtype=torch.float32)
    assert_close(grad(ops("training").scale(x, w).sum(), (x, w)), grad((x * w).sum(), (x, w)))


def test_variadic_and_saved_outputs(ops):
    a, b = torch.tensor(1.0, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    assert grad(ops("bindings").reverse([a, b])[0] * 5, (a, b)) == (0, 5)
    up, down = ops("bindings").split(a)
    assert (grad(up, a, retain_graph=True), grad(down, a)) == ((7,), (1,))
    x = torch.arange(4.0, requires_grad=True)
    assert grad(ops("bindings").reshape(x, [2, 2])[1].sum(), x)[0].tolist() == [0, 0, 1, 1]


def test_second_derivatives(ops):
    assert gradgradcheck(ops("training").cube, leaf(3))
    x = leaf()
    (slope,) = grad(ops("basics").square(x), x, create_graph=True)
    with pytest.raises(dlop.Error, match=r"square_backward: cannot differentiate .* it has no backward"):
        slope.backward()


@pytest.mark.parametrize("compiling", [False, True])
def test_no_backward_raises_only_when_differentiated(ops, compiled, compiling):
    add = ops("basics").add
    y = (compiled(lambda a, b: add(a, b)) if compiling else add)(
        torch.ones(2), torch.ones(2, requires_grad=True)
    )
    assert y.tolist() == [2, 2]
    with pytest.raises(dlop.Error, match="add: cannot differentiate with respect to 'b', since it has no"):
        y.sum().backward()


def test_integer_outputs_need_no_backward(ops):
    x = torch.tensor([0.0, 5], requires_grad=True)
    assert grad(x[ops("basics").nonzero(x)].sum(), x)[0].tolist() == [0, 1]


def test_forward_mode_is_refused(ops):
    with pytest.raises(dlop.Error, match="square: has no forward-mode derivative"):
        torch.func.jvp(ops("basics").square, (torch.ones(1),), (torch.ones(1),))


def test_only_what_the_backward_names_is_saved(ops):
    saved = []
    x = torch.ones(100, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        ops("dropout").dropout(x)
    assert saved == [2]  # the key


def test_a_shared_incoming_gradient_is_unchanged(ops):
    x, upstream = torch.tensor([2.0, 3], requires_grad=True), torch.ones(2)
    # The addition hands one tensor to both of its inputs, and square's backward may reuse its buffer.
    assert grad(ops("basics").square(x) + x * 1, x, upstream)[0].tolist() == [5, 7]
    assert upstream.tolist() == [1, 1]


def test_a_transposed_gradient(ops):
    x = torch.ones(3, 2, requires_grad=True)
    upstream = torch.arange(1.0, 7).view(2, 3).T
    assert grad(ops("basics").square(x), x, upstream)[0].tolist() == [[2, 8], [4, 10], [6, 12]]


def test_gemm_ignores_what_its_output_held(ops):
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        assert torch.empty(1).isnan()
        assert ops("gemm_relu").gemm_relu(torch.tensor([[1.0, 2]]), torch.tensor([[3.0], [4]])).tolist() == [
            [11]
        ]
    finally:
        torch.use_deterministic_algorithms(False)


def test_writing_a_stride_0_view_is_refused(ops, basics):
    cell = torch.tensor(2.0)
    with pytest.raises(dlop.ArgumentError, match="accumulate: 'total' "):
        ops("training").accumulate(cell.expand(3), torch.ones(3))
    with pytest.raises(dlop.ArgumentError, match="square: "):
        basics.square(cell.expand(3), out=cell.expand(3))
    assert (cell, cell._version) == (2, 0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_overwriting_a_saved_tensor_is_noticed(ops, mode):
    x = torch.ones(2, requires_grad=True)
    saved = x * 3
    loss = ops("basics").square(saved).sum()
    with mode():
        ops("training").accumulate(saved[1:], torch.ones(1))
    assert saved.tolist() == [3, 4]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_never_loses_a_gradient(ops):
    accumulate, x = ops("training").accumulate, torch.ones(2, requires_grad=True)
    with pytest.raises(dlop.ArgumentError, match="accumulate: 'total' is written, so it cannot be a leaf"):
        accumulate(x[:1], torch.ones(1))
    assert x.tolist() == [1, 1]
    for total, addend in (torch.zeros(2), x), (x * 1, torch.ones(2)):
        accumulate(total, addend)
        with pytest.raises(
            dlop.Error, match="accumulate: cannot differentiate through what it wrote to 'total'"
        ):
            total.sum().backward()


@pytest.mark.parametrize("compiling", [False, True])
def test_a_backward_gets_a_written_input_as_it_was(ops, compiled, compiling):
    times_previous = ops("training").times_previous
    call = compiled(lambda *tensors: times_previous(*tensors)) if compiling else times_previous
    state, x = torch.tensor([2.0, 3]), torch.tensor([5.0, 7], requires_grad=True)
    y = call(state, x)
    assert (y.tolist(), state.tolist(), state.requires_grad) == ([10, 21], [5, 7], False)
    assert grad(y.sum(), x)[0].tolist() == [2, 3]


def test_autocast_widens_for_an_f32_op(ops):
    x, w = torch.randn(2, 3), leaf(3, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        hidden = x @ torch.eye(3)
        y = ops("training").scale(hidden, w)
    assert (hidden.dtype, y.dtype) == (torch.bfloat16, torch.float32)
    assert_close(grad(y.sum(), w)[0], hidden.float().sum(0))


def test_autocast_follows_pytorchs_own_policy(ops):
    a, w = torch.randn(4, 8), leaf(8, 8, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = ops("gemm_relu").gemm_relu(a, w), (a @ w).relu()
        assert ops("gemm_relu").gemm_relu(a.double(), w.double()).dtype == torch.float64
        assert ops("dropout").dropout(a).dtype == torch.float32
        assert ops("dropout").dropout(ours).dtype == torch.bfloat16
        assert ops("basics").add(ours, a).dtype == torch.float32
        total = torch.zeros(4, 8)
        ops("training").accumulate(total, ours.detach())
    assert_close(ours, theirs)
    assert_close(total, ours.float())
    assert_close(grad(ours.sum(), w), grad(theirs.sum(), w), atol=0.05, rtol=0.02)


def test_autocast_rounds_only_what_the_op_allows(ops):
    training, boxes = ops("training"), torch.tensor([[1001.0, 1001, 1011, 1011]])
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(training.first(boxes, boxes.expand(2, 4)), boxes, atol=0, rtol=0)
        assert_close(training.first(boxes.half(), boxes.bfloat16()), boxes, atol=0, rtol=0)
        assert_close(training.first(boxes.half(), boxes.half()), boxes.half(), atol=0, rtol=0)
        assert_close(training.rounded(boxes, boxes.half()), boxes.bfloat16(), atol=0, rtol=0)
        with pytest.raises(dlop.ArgumentError, match="narrow: 'a' must be bf16; got f32"):
            training.narrow(boxes, boxes)
    with torch.autocast("cpu", torch.float16):
        assert_close(training.rounded(boxes, boxes), boxes, atol=0, rtol=0)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_input_is_kept_only_for_the_gradient_that_reads_it(standard, frozen):
    x, weight, kept = torch.randn(5, 3, requires_grad=True), torch.randn(2, 3, requires_grad=not frozen), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: kept.append(each.shape) or each, lambda each: each
    ):
        y = standard.linear(x, weight)
    assert kept == [x.shape, weight.shape][frozen:]
    wanted = [x] if frozen else [x, weight]
    assert_close(grad(y.square().sum(), wanted), grad((x @ weight.T).square().sum(), wanted))


def test_a_tensor_that_needs_a_gradient_is_no_attribute(plugin, ops):
    by, direct, operator = (
        torch.nn.Parameter(torch.tensor(2.0)),
        plugin("training").shift,
        ops("training").shift,
    )
    for x in torch.ones(2), torch.ones(2, requires_grad=True):
        for shift in direct, operator, operator.default:
            for arguments, named in ((x, None, by), {}), ((x,), {"by": by}):
                with pytest.raises(
                    dlop.ArgumentError, match=r"shift: 'by' must be a .*\.item\(\), or make it an input"
                ):
                    shift(*arguments, **named)
    with torch.autocast("cpu"), pytest.raises(dlop.ArgumentError, match="shift: 'by' must be a number"):
        direct(x, by=by)
    with pytest.raises(Exception, match="shift: 'by' must be a number"):
        torch.compile(lambda x: operator(x, by=by), backend="eager", fullgraph=True)(x)
    assert operator(x, by=by.detach()).tolist() == [3, 3]
