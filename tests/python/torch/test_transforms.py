"""torch.func, and random ops."""

import pytest
import torch
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dlop


def count_calls(name, work):
    """How often the kernel ran: the calls of the operator that hold no other such call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    events = [event for event in profile.events() if event.name == name]
    return sum(all(child.name != name for child in event.cpu_children) for event in events)


def test_the_gradient_of_a_map(ops):
    square, x = ops("basics").square, torch.tensor([1.0, 2, 3])
    assert grad(lambda x: vmap(square)(x).sum())(x).tolist() == [2, 4, 6]
    assert vmap(grad(square))(x).tolist() == [2, 4, 6]
    vmap(square)(x.requires_grad_()).sum().backward()
    assert x.grad.tolist() == [2, 4, 6]


def test_nested_transforms(ops):
    x = torch.tensor([1.0, 2], dtype=torch.float64)
    assert vmap(grad(grad(ops("training").cube)))(x).tolist() == [6, 12]
    assert jacrev(ops("basics").square)(x).tolist() == [[2, 0], [0, 4]]
    assert torch.func.functionalize(ops("basics").square)(x).tolist() == [1, 4]


@pytest.mark.parametrize(("in_dims", "calls"), [((1, None), 1), ((None, 0), 5), ((1, 0), 5)])
def test_vmap_folds_only_into_the_batch_dimensions(ops, in_dims, calls):
    a = torch.randn(2, 5, 3, 4) if in_dims[0] is not None else torch.randn(2, 3, 4)
    b = torch.randn(5, 4, 6) if in_dims[1] is not None else torch.randn(4, 6)
    mapped = vmap(ops("gemm_relu").gemm_relu, in_dims)
    assert_close(mapped(a, b), vmap(lambda a, b: (a @ b).relu(), in_dims)(a, b))
    assert count_calls("gemm_relu::gemm_relu", lambda: mapped(a, b)) == calls


def test_vmap_lines_up_batch_dimensions(ops):
    a, b = torch.randn(3), torch.randn(2, 3)
    assert_close(vmap(ops("basics").add, (0, None))(a, b), a[:, None, None] + b)
    assert_close(vmap(ops("training").total)(torch.ones(2, 3, 4)), torch.full((2, 4), 3.0))
    assert vmap(ops("training").total)(torch.ones(0, 3, 4)).shape == (0, 4)
    assert_close(vmap(lambda x: ops("bindings").reverse([x, torch.tensor(1.0)]))(a), [torch.ones(3), a])
    assert_close(vmap(ops("bindings").split)(a), (a + 1, a - 1))


def test_per_sample_gradients(ops):
    def per_sample(layer):
        return vmap(grad(lambda w, a: layer(a, w).sum()), (None, 0))(w, a)

    w, a = torch.randn(4, 2), torch.randn(3, 5, 4)
    assert_close(per_sample(ops("gemm_relu").gemm_relu), per_sample(lambda a, w: (a @ w).relu()))


def test_vmap_of_a_mutating_op(ops):
    def step(total, x):
        ops("training").accumulate(total, x)
        return total

    totals = torch.zeros(2, 3)
    vmap(step, (1, None))(totals, torch.tensor([1.0, 2]))
    assert totals.tolist() == [[1, 1, 1], [2, 2, 2]]
    with pytest.raises(dlop.ArgumentError, match="accumulate: 'total' is written, so vmap must map it too"):
        vmap(step, (None, 0))(torch.zeros(3), totals)


def test_vmap_of_a_data_dependent_shape(ops):
    assert vmap(ops("basics").nonzero)(torch.eye(2)).tolist() == [[0], [1]]
    with pytest.raises(dlop.ArgumentError, match="nonzero: vmap cannot stack 'index'"):
        vmap(ops("basics").nonzero)(torch.ones(2, 2).triu())


@pytest.mark.parametrize("key", [[1], [1, 2, 0], [1, 4, 0, 0]], ids=str)
def test_a_malformed_key_is_refused(ops, key):
    with pytest.raises(
        RuntimeError, match="dropout: 'key' must be a seed, an offset that is a multiple of 4"
    ):
        ops("dropout").dropout(torch.ones(3), key=key)


@pytest.mark.parametrize("direct", [False, True])
def test_random_ops_follow_manual_seed(ops, plugin, direct):
    uniform, like = (plugin if direct else ops)("dropout").uniform, torch.empty(10_000)
    torch.manual_seed(5)
    first, second = uniform(like), uniform(like)
    torch.manual_seed(5)
    dlop.seed(6)
    assert uniform(like).equal(first)
    assert (first == second).sum() < 3
    assert abs(first.mean() - 0.5) < 0.02


def test_every_way_to_call_draws_the_same_numbers(ops, plugin):
    direct, x = plugin("dropout").dropout, torch.ones(200)
    results = []
    for call in (
        lambda: ops("dropout").dropout(x),
        lambda: direct(x),
        lambda: direct(x, key=None),
        lambda: direct(dlop.Constant(x)),
        lambda: direct(x, out=torch.empty(200)),
        lambda: direct(x.clone().requires_grad_()),
    ):
        torch.manual_seed(5)
        results.append((call().tolist(), torch.rand(()).item()))
    assert results == results[:1] * 6


def test_vmap_folds_beside_a_group(standard):
    x, weight = torch.randn(3, 2, 4, 5), torch.randn(4, 5)
    mapped = vmap(lambda x: standard.rms_norm(x, weight, [4, 5], 1e-3), 1)
    assert_close(mapped(x), torch.nn.functional.rms_norm(x, [4, 5], weight, 1e-3).transpose(0, 1))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("direct", [False, True])
def test_checkpointing_replays_the_mask(ops, plugin, reentrant, direct):
    lib = plugin("dropout") if direct else ops("dropout")
    x = torch.ones(200, requires_grad=True)
    y = checkpoint(lambda x: lib.dropout(x * 1) * lib.uniform(x.detach()), x, use_reentrant=reentrant)
    y.sum().backward()
    assert 50 < y.count_nonzero() < 150
    assert_close(x.grad, y)


def test_vmap_randomness(ops):
    dropout, x = ops("dropout").dropout, torch.ones(2, 64)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(dropout)(x)
    assert torch.equal(*vmap(dropout, randomness="same")(x))
    assert not torch.equal(*vmap(lambda _: dropout(x[0]), randomness="different")(x))

    def loss(x):
        y = dropout(x)
        return y.sum(), y

    slopes, y = vmap(grad(loss, has_aux=True), randomness="different")(x)
    assert not torch.equal(*y)
    assert slopes.equal(y)
