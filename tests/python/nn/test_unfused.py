"""Where dlop.nn cannot fuse, it does what torch.nn does, and `plan()` says why."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from nn_reference import calls, check, check_second_derivatives, leaf, outcome, randomised, reference
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import dlop
from dlop import nn


def layers(nn):
    """`nn` is torch.nn or dlop.nn."""
    first = nn.LayerNorm(6), nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 8, bias=False), nn.SiLU()
    return nn.Sequential(*first, nn.RMSNorm(8), nn.Linear(8, 5), nn.ReLU(), nn.GELU("tanh"))


@pytest.fixture
def pair():
    theirs, ours = randomised(layers(torch.nn)), layers(nn)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def branching():
    """The modules that torch.nn lacks. It takes [n, 8] twice."""
    gated = nn.Linear(8, 64), nn.GEGLU(), nn.Bias(32), nn.SwiGLU(), nn.GEGLU("tanh")
    return randomised(
        nn.Sequential(*gated, nn.MakeExtraOutput(), nn.ConstantScale(2), nn.Add(), nn.Reshape([-1]))
    )


class Seeing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        self.seen.append(function)
        return function(*arguments, **(named or {}))


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        return result * 2 if function is F.linear else result


class Halved(torch.Tensor):
    """As a quantised weight, whose memory does not hold its values."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), named=None):
        if function is not F.linear:
            return super().__torch_function__(function, types, arguments, named)
        x, weight, bias = arguments
        return F.linear(x, weight.as_subclass(torch.Tensor) * 2, bias)


def with_subclass(model, x):
    model[1].weight = torch.nn.Parameter(model[1].weight.detach().as_subclass(Halved), requires_grad=False)
    with torch.autocast("cpu", torch.bfloat16), nn.fp8():
        assert model[1](x).dtype == torch.bfloat16
    return model(x)


def under(mode):
    def run(model, x):
        with mode():
            return outcome(model, model, [x])

    return run


def with_tangent(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))))


def with_hook(model, x):
    model[1].register_forward_hook(lambda module, inputs, y: y * 2)
    return model(x)


def jagged(model, x):
    y = model(torch.nested.as_nested_tensor([x[:1], x[1:]], layout=torch.jagged)).values()
    return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


def second_derivative(model, x):
    (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), [x, *model.parameters()])


def backward_under_a_mode(model, x):
    loss = model(x).sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    return x.grad.clone(), counter.get_total_flops()


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    return counter.get_total_flops()


# What is done with a model and its input, and what the plan then says.
CASES = {
    "dispatch mode": (under(Seeing), "not fused, since a dispatch mode is active"),
    "function mode": (under(Doubling), "not fused, since a torch function mode is active"),
    "flops": (flops, "in the latest call a module was not fused, since all modules have a hook"),
    "hook": (with_hook, "Linear\n  called by itself, since it has a hook"),
    "subclass": (with_subclass, "not fused, since a tensor is of the class Halved"),
    "jagged": (jagged, "not fused, since a tensor is of the class NestedTensor"),
    "forward mode": (with_tangent, "not fused, since a tensor has a forward-mode tangent"),
    "func": (
        lambda m, x: torch.func.hessian(m)(x[0]),
        "not fused, since a transform of torch.func is active",
    ),
    "negated": (lambda m, x: m(torch._neg_view(x)), "lazily negated"),
    "meta": (lambda m, x: m.to("meta")(x.to("meta")), "have no kernels for the device meta"),
    "complex": (lambda m, x: m[1].to(torch.cfloat) and m[1:2](x * 1j), ""),
    "sparse": (lambda m, x: m[1:3](x.to_sparse()), ""),
    "export": (lambda m, x: torch.export.export(m, (x,)).module()(x * 2), "since PyTorch is exporting it"),
    "create_graph": (
        lambda m, x: torch.autograd.grad(m(x).sum(), x, create_graph=True),
        "with create_graph=True",
    ),
    "second derivative": (
        second_derivative,
        "backward was not fused, since it is part of a second derivative",
    ),
    "backward mode": (backward_under_a_mode, "backward was not fused, since a dispatch mode is active"),
    "jacobian": (
        lambda m, x: jacobian(m, x, vectorize=True),
        "backward was not fused, since a tensor is batched",
    ),
    "hessian": (
        lambda m, x: hessian(lambda x: m(x).square().sum(), x, vectorize=True),
        "backward was not fused",
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_it_does_what_torch_nn_does_and_says_why(case, pair):
    (run, why), x = CASES[case], torch.randn(3, 6)
    assert_close(*(run(model, x.clone().requires_grad_()) for model in pair), atol=1e-4, rtol=1e-3)
    assert why in pair[0].plan()


def test_the_plan_forgets_a_reason_once_a_call_has_fused(pair):
    model, x = pair[0], leaf(3, 6)
    fused = model.plan()
    for run in flops, under(Seeing), second_derivative:
        run(model, x)
        assert model.plan() != fused
        model(x)
        assert model.plan() == fused


def test_a_mode_sees_the_ops_that_it_sees_of_torch_nn(pair):
    seen = []
    for model in pair:
        with Seeing() as mode:
            model(leaf(3, 6)).sum().backward()
        seen.append(mode.seen)
    assert seen[0] == seen[1]


def test_a_default_device_does_not_stop_fusing(pair):
    with torch.device("cpu"):
        check(pair[0], leaf(3, 6), atol=1e-4, rtol=1e-4)
    assert "linear_gelu" in calls(pair[0], "forward")


@pytest.mark.parametrize(
    "mode", [Seeing, lambda: torch.autocast("cpu", torch.bfloat16)], ids=["mode", "autocast"]
)
def test_the_modules_that_torch_nn_lacks_have_bodies_too(mode):
    model, inputs = branching(), [leaf(3, 8), leaf(8)]
    with mode(), Seeing():
        check(model, *inputs)
    got, expected = (
        jacobian(each, tuple(inputs), vectorize=True) for each in (model, lambda *x: reference(model, *x))
    )
    assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("modules", "inputs"),
    [
        (lambda: [nn.ReLU(), nn.ConstantScale(3)], [torch.arange(-3, 3)]),
        (lambda: [nn.ReLU(), nn.Add(), nn.SiLU()], [leaf(3), leaf(3, dtype=torch.float64)]),
        (lambda: [nn.ConstantScale(2), nn.AddInPlace()], [leaf(3), leaf(3, dtype=torch.float64)]),
        (lambda: [nn.Bias(1), nn.GELU()], [leaf(2, 3)]),
        (lambda: [nn.ReLU(), nn.Reshape([-1])], [leaf(*[1] * 40, 3)]),
    ],
    ids=["integers", "two dtypes", "two dtypes in place", "broadcast", "rank"],
)
def test_what_only_the_standard_ops_refuse_runs(modules, inputs):
    model = nn.Sequential(*modules())
    check(model, *inputs)
    assert "not fused, since it was refused: " in model.plan()


def test_a_module_that_no_step_can_hold_says_why(basics, plugin):
    class Overriding(nn.ReLU):
        def forward(self, x):
            return x

    for modules, why in [
        ([Overriding()], "called by itself, since it overrides `forward`"),
        ([torch.nn.ReLU()], "called by itself, since it is not a module of dlop.nn"),
        ([nn.ReLU(inplace=True)], "called by itself, since it has inplace=True"),
        ([nn.Sequential(nn.ReLU(), fuse=False)], "called by itself, since its `fuse` differs"),
        ([nn.Op(basics.nonzero)], "called by itself, since it has an output whose size depends on the data"),
        (
            [nn.Op(plugin("training").times_previous)],
            "called by itself, since it has an input that it writes",
        ),
        ([nn.Dropout(), nn.Dropout()], "a new step, since a step holds one random op at most"),
    ]:
        assert why in nn.Sequential(*modules).plan()
    assert "since `fuse` is false" in nn.Sequential(nn.ReLU(), fuse=False).plan()


def test_autocast_says_why_it_parts_a_step(plugin):
    model, x = nn.Sequential(nn.Op(plugin("training").cast, to="f32"), nn.Linear(4, 4)), torch.randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(x), F.linear(x, *model.parameters()))
    assert "not fused, since it was refused: autocast needs the dtype that cast gives" in model.plan()


WITHOUT_PRIVATE_NAMES = """
import torch
from torch.utils.checkpoint import checkpoint
from dlop import nn

ours, theirs = (each.Sequential(each.Linear(4, 4), each.GELU(), each.Dropout()) for each in (nn, torch.nn))
ours.load_state_dict(theirs.state_dict())
x, results = torch.randn(3, 4, requires_grad=True), []
for model in ours, theirs:
    torch.manual_seed(0)
    results.append(torch.autograd.grad(model(x).square().sum(), x))
torch.testing.assert_close(*results)
print(ours.plan())
with nn.fp8():
    ours(x)
    try:
        checkpoint(ours, x, use_reentrant=True)
    except RuntimeError as error:
        print(error)
"""


def test_without_pytorchs_private_names_nothing_fuses(monkeypatch):
    monkeypatch.setenv("DLOP_TORCH_PRIVATE", "0")
    text = subprocess.check_output([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], text=True)
    assert "called by itself, since dlop's native autograd does not work with this PyTorch" in text
    assert "must be inside a checkpointed function" in text


def test_symbolic_trace_keeps_each_module(pair):
    model, x = pair[0].append(nn.Dropout()), torch.randn(3, 6)
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == list("0123456789")
    assert_close(traced.eval()(x), pair[1](x))
    assert_close(torch.fx.symbolic_trace(model[1])(x), pair[1][1](x))


def test_symbolic_trace_follows_branches_hooks_and_ops(basics):
    square = nn.Op(basics.square)
    square.reference = lambda x: [x.square()]
    model, inputs = nn.Sequential(branching(), square), [leaf(3, 8), leaf(8)]
    check(model, *inputs, function=torch.fx.symbolic_trace(model), atol=1e-4, rtol=1e-4)
    for module in model[0]:
        module.register_forward_pre_hook(lambda module, given: (given[0] * 0.5, *given[1:]))
    assert_close(torch.fx.symbolic_trace(model)(*inputs), model(*inputs))


@pytest.mark.parametrize("fuse", [True, False])
def test_second_derivatives_pass_gradgradcheck(fuse, place):
    model = (
        nn.Sequential(nn.RMSNorm(8), nn.Dropout(0.3), branching(), nn.LayerNorm(16), fuse=fuse)
        .to(place)
        .double()
    )

    def seeded(*inputs):
        torch.manual_seed(0)
        return model(*inputs)

    inputs = [leaf(2, 8, dtype=torch.float64, device=place) for _ in range(2)]
    assert torch.autograd.gradgradcheck(seeded, inputs, fast_mode=True)


def test_a_third_derivative(pair):
    """By finite differences, since PyTorch's own layer_norm has a wrong one."""
    model, x = pair[0].double(), leaf(2, 6, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda x: torch.autograd.grad(model(x).sum(), x, create_graph=True), x, fast_mode=True
    )


def test_a_second_derivative_under_autocast(pair):
    x = leaf(3, 6)
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (second_derivative(model[1:4], x) for model in pair)
    assert_close(got, expected, atol=0.05, rtol=0.05)


def test_a_plugins_op_has_the_second_derivative_that_it_defines(plugin, fusing):
    cube = nn.Op(plugin("training").cube)
    cube.reference = lambda x: [x**3]
    model, x = nn.Sequential(nn.Linear(4, 4), cube, nn.SiLU()).double(), leaf(3, 4, dtype=torch.float64)
    check_second_derivatives(model, x)
    model[1] = nn.Op(fusing.twice)
    with pytest.raises(dlop.Error, match="twice_backward: cannot differentiate"):
        second_derivative(model, x)
