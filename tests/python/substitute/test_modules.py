"""What `substitute` returns, and how that lives with the rest of PyTorch."""

import copy
import gc
import inspect
import io
import os
import subprocess
import sys
import weakref

import pytest
import torch
from substitution import assert_same, gelu, ran
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dlop


class Gated(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.gate, self.up, self.dropout, self.breaks = (
            nn.Linear(8, 8),
            nn.Linear(8, 8),
            nn.Dropout(0.5),
            breaks,
        )
        self.register_buffer("shift", torch.randn(8))

    def forward(self, x, scale=2.0):
        x = F.silu(self.gate(x)) * self.up(x)
        if self.breaks and x.sum().item() > -1e9:
            x = F.silu(x) * self.shift
        return self.dropout(x) + scale


@pytest.fixture(scope="module")
def llm(plugin):
    return plugin("llm")


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(3, 8, requires_grad=True)


def test_a_module_shares_its_state_and_the_original_runs_as_before(llm, x):
    model = Gated()
    ours = dlop.torch.substitute(model, llm.swiglu)
    assert isinstance(ours, Gated) and type(model) is Gated
    assert inspect.signature(ours.forward) == inspect.signature(model.forward)
    assert list(ours.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(ours.parameters(), model.parameters(), strict=True))
    for change in lambda: None, ours.eval, model.train, ours.double:
        change()
        x = x.to(model.shift.dtype)
        assert ours.training == model.training
        assert (ran(ours, x)[1], ran(model, x)[1]) == ({"swiglu": 1}, {})
        assert_same(ours, model, [x], [x, *model.parameters()])


@pytest.mark.parametrize("way", ["deepcopy", "save"])
def test_a_copy_has_weights_of_its_own_and_keeps_the_ops(llm, x, way, monkeypatch):
    ours = dlop.torch.substitute(Gated().eval(), llm.swiglu)
    if way == "save":
        monkeypatch.setitem(sys.modules, Gated.__module__, inspect.getmodule(Gated))
        torch.save(ours, file := io.BytesIO())
        other = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        other = copy.deepcopy(ours)
    assert other.gate.weight is not ours.gate.weight
    got, calls = ran(other, x)
    assert calls == {"swiglu": 1}
    assert_close(got, Gated.forward(ours, x))


def test_a_wrapped_forward_belongs_to_one_module(llm, x):
    model = Gated().eval()
    plain = model(x)
    model.forward = lambda x: -Gated.forward(model, x)
    ours = dlop.torch.substitute(model, llm.swiglu)
    inner = ours.forward
    ours.forward = lambda x: 3 * inner(x)
    got, calls = ran(ours, x)
    assert calls == {"swiglu": 1}
    assert_close((got, model(x)), (-3 * plain, -plain))
    assert ours.train().training and model.training


def test_a_hook_that_is_added_later_runs(llm, x):
    model = Gated().eval()
    ours = dlop.torch.substitute(model, llm.swiglu)
    before = ours(x)
    model.up.register_forward_hook(lambda module, inputs, output: -output)
    assert_close(ours(x), 4 - before)


def test_a_parameter_that_is_unfrozen_gets_the_models_own_gradient(llm, x):
    class Detaching(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.randn(8), requires_grad=False)

        def forward(self, x):
            return self.gate * self.gate.sigmoid().detach() * x

    model = Detaching()
    ours = dlop.torch.substitute(model, llm.swiglu)
    assert ran(ours, x)[1] == {"swiglu": 1}
    model.requires_grad_()
    assert_same(ours, model, [x], [model.gate])


@pytest.mark.parametrize("is_function", [False, True])
def test_a_model_that_is_dropped_is_freed(llm, x, is_function):
    def use():
        model = Gated()
        dlop.torch.substitute((lambda x: model(x)) if is_function else model, llm.swiglu)(x)
        return weakref.ref(model.gate.weight)

    weight = use()
    gc.collect()
    assert weight() is None


def test_models_of_one_class_do_not_meet_after_a_graph_break(llm, x):
    models = [Gated(breaks=True).eval() for _ in range(2)]
    ours, other = dlop.torch.substitute(models[0], llm.swiglu), dlop.torch.substitute(models[1], llm.softmax)
    compiled = torch.compile(models[0], backend="eager")
    for _ in range(2):
        assert [ran(each, x)[1] for each in (ours, other, compiled)] == [{"swiglu": 2}, {}, {}]
    assert_same(ours, models[0], [x])


@pytest.mark.full
def test_numbers_that_keep_changing_keep_their_meaning(llm, x):
    def function(x, w, eps):
        return F.silu(x * (x.square().mean(-1, True) + eps).rsqrt() * w) * x

    ours, w = dlop.torch.substitute(function, [llm.rms_norm]), torch.randn(8)
    for step in range(1, 12):
        got, calls = ran(ours, x, w, step / 7)
        assert calls == {"rms_norm": 1}
        assert_close(got, function(x, w, step / 7))


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.full)])
def test_torch_compile_gets_the_graphs_with_the_ops_in_them(llm, x, breaks, dynamic):
    model, graphs = Gated(breaks).eval(), []

    def backend(module, _):
        graphs.append(module.code)
        return module.forward

    ours = dlop.torch.substitute(model, llm.swiglu)
    compiled = torch.compile(ours, backend=backend, fullgraph=not breaks, dynamic=dynamic)
    assert ran(compiled, x)[1] == {"swiglu": 1 + breaks}
    assert sum("swiglu" in each for each in graphs) == 1 + breaks
    assert_same(compiled, model, [x])
    assert ran(ours, x)[1] == {"swiglu": 1 + breaks}


def test_a_compiled_caller_is_itself_left_alone(llm, x):
    model = Gated().eval()
    ours = dlop.torch.substitute(model, llm.swiglu)
    compiled = torch.compile(lambda x: model(x) + ours(x) + model(2 * x), backend="aot_eager", fullgraph=True)
    assert ran(compiled, x)[1] == {"swiglu": 1}
    assert_same(compiled, lambda x: 2 * model(x) + model(2 * x), [x])


def test_a_strict_export_has_the_ops_and_another_is_the_original(llm, x):
    model = Gated().eval()
    ours = dlop.torch.substitute(model, llm.swiglu)
    for strict in False, True:
        program = torch.export.export(ours, (x,), strict=strict)
        assert ("swiglu" in program.graph_module.code) == strict
        assert_close(program.module()(x), model(x))


@pytest.mark.full
def test_inductor_keeps_the_ops(llm, x):
    model = Gated().eval()
    compiled = torch.compile(dlop.torch.substitute(model, llm.swiglu), fullgraph=True)
    assert ran(compiled, x)[1].get("swiglu") == 1
    assert_same(compiled, model, [x], [x, *model.parameters()])


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoint_replays_the_ops_and_the_dropout(llm, x, is_inside):
    model = Gated()

    def around(module):
        return lambda x: checkpoint(module, x, use_reentrant=False)

    ours = dlop.torch.substitute(around(model) if is_inside else model, llm.swiglu)
    ours = ours if is_inside else around(ours)
    assert ran(lambda: ours(x).sum().backward())[1] == {"swiglu": 2, "swiglu_backward": 1}
    assert_same(ours, model, [x], [x, *model.parameters()])


def test_the_search_draws_none_of_the_callers_random_numbers_and_runs_in_inference_mode(llm, x):
    model = Gated()
    ours = dlop.torch.substitute(model, llm.swiglu)
    with torch.inference_mode():
        assert_same(ours, model, [x.detach()])
        assert ran(ours, x)[1] == {"swiglu": 1}


def test_the_report(llm, plugin, x):
    def function(x):
        return model(x).softmax(0)

    model = nn.Sequential(Gated())
    ours = dlop.torch.substitute(
        function, [llm.swiglu, llm.softmax, llm.rope, plugin("dropout").dropout, gelu]
    )
    ours(x)
    report = dlop.torch.report(ours)
    (site,) = report.sites
    line = inspect.getsourcelines(Gated.forward)[1] + 1
    assert (site.op, site.where, site.replaced) == ("swiglu", f"0 (test_modules.py:{line})", ("silu", "mul"))
    assert 0 < site.error < 1e-6
    assert str(report).startswith(
        f"swiglu: 1 site, largest error {site.error:.1e}\n  {site.where}: silu mul;"
    )
    assert report.misses["softmax"].operations[-1] == "softmax"
    assert list(report.misses) == ["softmax", "rope", "dropout", "gelu"]
    assert "dropout: no site\n  the op draws random numbers" in str(report)


def test_a_search_that_fails_leaves_the_model_running(llm, x, monkeypatch):
    monkeypatch.setattr("dlop._substitute.search.verify", lambda *_: [][0])
    model = Gated()
    with pytest.warns(
        UserWarning, match="substitute: a graph stays as it is, since its search failed: IndexError"
    ):
        assert_same(dlop.torch.substitute(model, llm.swiglu), model, [x])


def test_bad_arguments(llm):
    with pytest.raises(dlop.ArgumentError, match=r"substitute: 'ops' must be an op such as .*; got str"):
        dlop.torch.substitute(Gated(), ["swiglu"])
    with pytest.raises(dlop.ArgumentError, match=r"substitute: 'model' must be a module or .*; got Library"):
        dlop.torch.substitute(llm, llm)
    with pytest.raises(dlop.ArgumentError, match=r"report: 'substituted' must come from .*; got Gated"):
        dlop.torch.report(Gated())


@pytest.mark.full
def test_the_public_paths_substitute_too(llm):
    program = f"""
import torch, dlop
def function(x, w): return w * x * (x.square().mean(-1, True) + norm.eps).rsqrt()
norm, x, w = torch.nn.LayerNorm(8), torch.randn(3, 8), torch.randn(8)
ours = dlop.torch.substitute(function, dlop.library.load({llm.__file__!r}).rms_norm)
for norm.eps in 1e-5, 0.5:
    for each in ours, torch.compile(ours, backend="eager"):
        torch.testing.assert_close(each(x, w), function(x, w))
assert dlop.torch.report(ours).counts == {{"rms_norm": 1}}
"""
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "DLOP_TORCH_PRIVATE": "0"}, check=True)
