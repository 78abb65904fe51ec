import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import dlop


def test_every_dtype_passes_without_a_copy(bindings):
    for name in "bool", "int8", "uint16", "int64", "half", "bfloat16", "double", "cfloat", "float8_e4m3fn":
        x = torch.tensor([0, 1, 3]).to(getattr(torch, name))
        y = bindings.copy(x)
        assert (type(y), y.dtype, y.tolist()) == (torch.Tensor, x.dtype, x.tolist())
        assert bindings.address(x[1:]).item() == x[1:].data_ptr()


def test_results_are_ordinary_tensors(basics):
    y = basics.square(torch.arange(1.0, 7).view(2, 3).T)
    assert y.tolist() == [[1, 16], [4, 25], [9, 36]]
    assert y.resize_(100)[5] == 36
    assert basics.square(torch.empty(0, 3)).shape == (0, 3)
    assert basics.square(torch.tensor(3.0)).tolist() == 9
    with torch.device("meta"):
        assert basics.square(y).device.type == "cpu"


def test_a_gradient_is_never_lost(basics):
    w = torch.nn.Parameter(torch.tensor([3.0]))
    assert torch.autograd.grad(basics.square(w) + basics.square(w * 1), w) == (12,)
    assert torch.func.grad(lambda x: basics.square(x).sum())(w.detach()) == 6
    for call in (
        lambda: basics.square(w.detach(), out=w),
        lambda: basics.square.vjp(w.detach(), w),
        lambda: dlop.Constant(w),
    ):
        with pytest.raises(dlop.ArgumentError, match="detach"):
            call()
    with torch.no_grad():
        assert basics.square(w) == 9


def test_a_tangent_is_never_lost(basics):
    x = torch.tensor([3.0])
    with forward_ad.dual_level(), torch.no_grad():
        assert basics.square(x) == 9
        with pytest.raises(dlop.Error, match="square: has no forward-mode derivative"):
            basics.square(forward_ad.make_dual(x, x))


def test_negated_and_conjugated_views(bindings):
    conjugated = torch.tensor([1 + 2j]).conj()
    assert bindings.copy(conjugated).tolist() == [1 - 2j]
    assert bindings.copy(conjugated.imag).tolist() == [-2]
    for view in conjugated, conjugated.imag:
        with pytest.raises(dlop.ArgumentError, match="negated or conjugated"):
            bindings.copy(view, out=view)


def shrunk(size, start):
    x = torch.ones(4)[start:]
    x.untyped_storage().resize_(size)
    return x


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(4, device="meta"),
        lambda: torch._to_functional_tensor(torch.ones(4)),
        lambda: torch._efficientzerotensor(4),
        lambda: shrunk(0, 0),
        lambda: shrunk(0, 1),
        lambda: shrunk(8, 0),
    ],
)
def test_tensors_without_memory_are_refused(basics, make):
    with pytest.raises(dlop.ArgumentError, match="square: 'x' "):
        basics.square(make())


def test_fake_and_mapped_tensors_go_through_the_bridge(basics):
    fake = FakeTensorMode().from_tensor(torch.ones(4)[1:])
    assert (type(basics.square(fake)), basics.square(fake).shape) == (type(fake), (3,))
    with pytest.raises(dlop.ArgumentError, match="square: 'x' must have memory"):
        basics.square.vjp(fake, fake)
    assert torch.vmap(basics.square)(torch.tensor([2.0, 3.0])).tolist() == [4, 9]


def test_autograd_sees_writes(basics, bindings):
    w, saved = torch.ones(2, requires_grad=True), torch.full((2,), 3.0)
    loss = (w * saved).sum()
    with pytest.raises(dlop.ArgumentError):
        basics.square(torch.ones(5), out=saved)
    loss.backward(retain_graph=True)
    basics.square(saved, out=bindings.reshape(saved, [2]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    counts = torch.zeros(1, dtype=torch.uint8)
    bindings.increment(counts)
    assert (counts.item(), counts._version) == (1, 1)


def test_inference_tensors(basics):
    with torch.inference_mode():
        y = basics.square(torch.tensor([2.0]))
        assert y.is_inference()
        basics.square(y, out=y)
    assert basics.square(y, out=y) == 256
