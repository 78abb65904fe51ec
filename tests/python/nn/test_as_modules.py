"""All that users do with a torch.nn.Module."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from nn_reference import calls, check, leaf, mlp, outcome, randomised, reference
from torch.testing import assert_close

from dlop import nn


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(5):
        optimiser.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimiser.step()


def serial(model):
    """How many plans the first step's pipeline had made before the latest."""
    return model._planned.steps[0]._fused.latest[0].plan(None)[2]


def test_it_trains_and_saves_as_torch_nn_does(place):
    theirs, ours = randomised(mlp(torch.nn)).to(place), mlp(nn).to(place)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(16, 6, device=place)
    train(ours, x)
    train(theirs, x)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_it_is_called_by_keyword_as_torch_nn_is():
    theirs, ours = randomised(mlp(torch.nn)), mlp(nn)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(16, 6)
    assert_close(ours(input=x), theirs(input=x))
    assert_close(ours[0](input=x), theirs[0](input=x))


def test_a_new_shape_only_rebinds_and_all_else_replans_once():
    model = mlp(nn)
    serials = []
    for rows, dtype, frozen in [
        (2, 32, 0),
        (9, 32, 0),
        (9, 64, 0),
        (3, 64, 0),
        (3, 64, 1),
        (4, 32, 0),
        (5, 64, 1),
    ]:
        model.to(getattr(torch, f"float{dtype}"))[0].weight.requires_grad_(not frozen)
        model.eval().train()
        check(model, leaf(rows, 6, dtype=model[0].weight.dtype))
        serials.append(serial(model))
    assert serials == [0, 0, 1, 1, 2, 0, 2]


def test_frozen_layers_get_no_backward():
    model = mlp(nn)
    model[:3].requires_grad_(False)
    check(model, torch.randn(4, 6))
    assert calls(model, "backward") == ["linear_backward"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_it_is_fused_and_records_nothing(mode):
    model = mlp(nn)
    with mode():
        x = torch.randn(4, 6)
        assert_close(model(x), reference(model, x)[0])
        assert model(x).grad_fn is None
    assert (calls(model, "forward")[0], calls(model, "backward")) == ("linear_gelu", [])


def test_two_forwards_before_one_backward(place):
    model = mlp(nn).to(place)
    x, z = leaf(4, 6, device=place), torch.randn(2, 3, 6, device=place)
    leaves = [x, *model.parameters()]
    loss = model(x).square().sum() + model(z).sum()
    expected = torch.autograd.grad(
        reference(model, x)[0].square().sum() + reference(model, z)[0].sum(), leaves
    )
    assert_close(torch.autograd.grad(loss, leaves, retain_graph=True), expected)
    assert_close(torch.autograd.grad(loss, leaves), expected)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


@pytest.mark.parametrize("fuse", [True, False])
def test_dropout_follows_the_seed_the_mode_and_its_own_mask(fuse, place):
    model = nn.Sequential(nn.Dropout(0.5), nn.MakeExtraOutput(), nn.Dropout(0.5), fuse=fuse)
    x = torch.ones(4000, device=place, requires_grad=True)
    torch.manual_seed(1)
    y, first = model(x)
    assert [round(each.count_nonzero().item() / 4000, 1) for each in (first, y * 1)] in (
        [0.5, 0.2],
        [0.5, 0.3],
    )
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(model(x)[0], y)
    torch.manual_seed(1)
    assert torch.equal(model(x)[0], y)
    assert torch.equal(model.eval()(x)[0], x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_the_dtypes_that_pytorch_does(dtype, place):
    model = nn.Sequential(
        nn.MakeExtraOutput(), mlp(nn), nn.Bias(3), nn.MakeExtraOutput(), nn.Add(), nn.ReLU()
    )
    model.to(place)
    with torch.autocast(place, dtype):
        check(model, leaf(4, 6, device=place), leaf(4, 3, device=place), atol=0.06, rtol=0.06)
        assert "linear_gelu" in calls(model, "forward")
        check(model.double(), *(leaf(4, n, device=place, dtype=torch.float64) for n in (6, 3)))


def test_autocast_casts_for_an_op_that_lacks_the_dtype(basics):
    model = nn.Sequential(nn.Linear(4, 4), nn.Op(basics.square), nn.Linear(4, 4))
    with torch.autocast("cpu", torch.bfloat16):
        y = model(torch.ones(2, 4))
    y.sum().backward()
    assert (y.dtype, model[0].weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_an_op_is_rounded_under_autocast_only_if_it_says_so(plugin):
    training, a, b = plugin("training"), torch.full((2, 4), 1001.0), torch.ones(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        for op, dtype in (training.first, torch.float32), (training.rounded, torch.bfloat16):
            model = nn.Sequential(nn.ReLU(), nn.Op(op), nn.ReLU())
            assert_close((model(a, b), model[1](a, b)), (a.to(dtype),) * 2)
            assert "since" not in model.plan().replace("it has no backward", "")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_a_norm_with_f32_weights_fuses_on_bf16(norm, autocast):
    model = randomised(nn.Sequential(nn.Add(), norm(8)))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        check(model, *(leaf(4, 8, dtype=torch.bfloat16) for _ in range(2)), atol=0.05, rtol=0.05)
    assert calls(model, "forward")[0].startswith("add_")


@pytest.mark.parametrize("kind", ["ReLU", "SiLU", "Dropout"])
@pytest.mark.parametrize("before", [None, "", "MakeExtraOutput", "AddInPlace", "Dropout"])
def test_inplace_writes_whatever_can_be_seen(kind, before):
    module = getattr(nn, kind)(inplace=True)
    first = [getattr(nn, before)().eval()] if before else []
    model = module if before is None else nn.Sequential(*first, module)
    x = leaf(500)
    seen = x * 1
    y = model(torch.zeros(500), seen) if before == "AddInPlace" else model(seen)
    y = y[0] if before == "MakeExtraOutput" else y
    expected = x * 2 * (y != 0) if kind == "Dropout" else getattr(torch.nn, kind)()(x)
    assert y.data_ptr() == seen.data_ptr()
    assert not torch.equal(seen, x)
    assert_close(*((each, torch.autograd.grad(each.sum(), x)) for each in (y, expected)))


def test_inplace_still_fuses_within_a_step():
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True))
    check(model, leaf(4, 6))
    assert calls(model, "forward") == ["linear_relu"]


def test_a_model_that_an_earlier_release_pickled_opens():
    stored = torch.load(Path(__file__).with_name("earlier_model.pt"), weights_only=False)
    assert_close(stored["model"](*stored["inputs"]), stored["outputs"])
    assert_close(stored["model"].state_dict(), stored["state_dict"])
    assert "linear_gelu" in calls(stored["model"], "forward")


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"dlop.nn._" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_has_its_own_parameters(duplicate, basics):
    model, x = nn.Sequential(mlp(nn), nn.Op(basics.square)), torch.randn(4, 6)
    before = model(x)
    twin = duplicate(model)
    assert torch.equal(twin(x), before)
    train(twin, x)
    assert torch.equal(model(x), before)
    assert not torch.equal(twin(x), before)


def test_every_edit_takes_effect():
    inner = nn.Sequential(nn.ConstantScale(2))
    model, x = nn.Sequential(nn.Linear(6, 6), inner, nn.LayerNorm(6)), leaf(4, 6)
    for edit in [
        lambda: setattr(inner[0], "scale", -3),
        lambda: inner.append(nn.GELU()),
        lambda: setattr(model[0], "bias", None),
        lambda: model[0].register_parameter("bias", torch.nn.Parameter(torch.randn(6))),
        lambda: setattr(model[0], "weight", torch.nn.Parameter(torch.randn(6, 6))),
        lambda: model.load_state_dict(randomised(copy.deepcopy(model)).state_dict(), assign=True),
        lambda: torch.nn.utils.parametrizations.weight_norm(model[0]),
        lambda: model.__setitem__(2, nn.RMSNorm(6)),
        lambda: model.insert(0, nn.SiLU()),
        lambda: model.pop(1),
    ]:
        before = model(x)
        edit()
        check(model, x, atol=1e-4, rtol=1e-4)
        assert before.shape == model(x).shape


def test_sums_and_multiples_keep_their_branches():
    model = nn.Sequential(nn.MakeExtraOutput(), nn.Linear(6, 6))
    for longer in model + model, 2 * model:
        assert isinstance(longer, nn.Sequential)
        check(longer, leaf(4, 6))


def test_hooks_and_overrides_on_a_member_run():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = nn.Sequential(nn.Linear(6, 6), nn.ReLU()), torch.randn(4, 6)
    plain = model(x)
    handle = model[0].register_forward_hook(lambda module, inputs, y: 2 * y)
    assert_close(model(x), 2 * plain)
    handle.remove()
    assert_close(model(x), plain)
    assert calls(model, "forward") == ["linear_relu"]
    doubled = nn.Sequential(Doubled(6, 6), nn.ReLU())
    doubled.load_state_dict(model.state_dict())
    assert_close(doubled(x), 2 * plain)


def test_a_hook_on_all_modules_sees_each_member():
    model, x, seen = nn.Sequential(nn.Linear(6, 6), nn.ReLU()), torch.randn(4, 6), []
    plain = model(x)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        assert_close(model(x), plain)
    assert seen == [*model, model]
    assert calls(model, "forward") == ["linear_relu"]


def test_a_dropped_model_is_freed_without_the_collector():
    model = mlp(nn)
    model(torch.randn(4, 6))
    model[0](torch.randn(4, 6))
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_it_can_be_built_on_the_meta_device():
    with torch.device("meta"):
        model = mlp(nn)
        assert model(torch.empty(4, 6)).shape == (4, 3)
    model.to_empty(device="cpu").load_state_dict(mlp(torch.nn).state_dict())
    check(model, leaf(4, 6))


def test_transforms_of_torch_func_apply():
    model, x = mlp(nn), torch.randn(5, 6)

    def per_sample(module):
        def loss(parameters, row):
            return torch.func.functional_call(module, parameters, row).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    assert_close(per_sample(model), per_sample(mlp(torch.nn)))


def test_lazily_negated_tensors_are_read_rightly():
    model, x = mlp(nn), leaf(4, 6)
    negated = torch._neg_view(torch.ones(4, 3))
    assert_close(model(torch._neg_view(x)), reference(model, -x)[0])
    assert_close(*(torch.autograd.grad(y, x, negated) for y in (model(x), reference(model, x)[0])))


def test_threads_share_one_model():
    model = mlp(nn)
    inputs = [[leaf(1 + i % 7, 6)] for i in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: outcome(model, model, x), inputs))
    assert_close(results, [outcome(lambda x: reference(model, x), model, x) for x in inputs])


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_training_step():
    model = nn.Sequential(mlp(nn), nn.MakeExtraOutput(), nn.Dropout()).cuda()
    twin = copy.deepcopy(model)
    graphed = torch.cuda.make_graphed_callables(twin, (leaf(64, 6, device="cuda"),))
    x = leaf(64, 6, device="cuda")
    dropped, y = (each.clone() for each in graphed(x))
    y.sum().backward()
    expected = reference(model[0], x)[0]
    assert_close(y, expected)
    assert_close(
        [p.grad for p in twin.parameters()], torch.autograd.grad(expected.sum(), [*model.parameters()])
    )
    assert not torch.equal(graphed(x)[0], dropped)
