"""Two gloo processes on loopback, which get libraries and ops by pickle."""

import copy

import pytest
import torch
import torch_workers
from torch.testing import assert_close


@pytest.fixture(scope="module")
def given(plugin, ops):
    torch.manual_seed(0)
    return torch_workers.Model(plugin("gemm_relu"), ops("basics").square), torch.randn(4, 5, 4)


@pytest.fixture(scope="module")
def ranks(given, plugin, ops, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(
            torch_workers.work,
            (folder, *given, plugin("dropout").dropout, ops("training"), plugin("real")),
            2,
        )
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("way", ["trained", "fsdp"])
def test_ddp_and_fsdp_train_to_the_single_process_result(given, ranks, way):
    model, x = given
    alone = torch_workers.train(copy.deepcopy(model), x)
    assert not alone[0].allclose(model.w)
    assert_close([rank[way] for rank in ranks], [alone, alone])


def test_the_fused_adamw_trains_under_fsdp(given, ranks):
    model, x = given
    alone = torch_workers.train(copy.deepcopy(model), x, torch.optim.AdamW)
    assert_close([rank["adamw"] for rank in ranks], [alone, alone])


def test_a_write_to_a_dtensor_has_a_gradient(given, ranks):
    _, x = given
    for rank in ranks:
        assert_close(rank["through_write"], (0, (2 * x).exp(), (2 * x).exp() * (1 + 2 * x)))


def test_a_batch_sharded_call_gathers_nothing(given, ranks):
    model, x = given
    y = (x[:3] @ model.w).relu()
    for name, placement, value in (
        *((name, "Shard(dim=0)", y) for name in ("batch", "direct", "inference")),
        ("grad", "Partial(sum)", torch.autograd.grad(y.sum(), model.w)[0]),
        ("summed", "Partial(sum)", x[:3].sum((0, 1))),
        ("written", "Shard(dim=0)", x[:3]),
    ):
        for result in (rank[name] for rank in ranks):
            assert (name, result["placement"], result["collectives"]) == (name, placement, 0)
            assert_close(result["value"], value)


@pytest.mark.parametrize(("name", "count"), [("linear", 1), ("norm0", 0), ("norm1", 0)])
def test_declared_dimensions_communicate_as_pytorchs_own_ops_do(ranks, name, count):
    for ours, theirs in (rank["declared"][name] for rank in ranks):
        assert ours[:2] == theirs[:2]
        assert sum(ours[1].values()) == count
        assert_close(ours[2], theirs[2], atol=1e-3, rtol=1e-4)


def test_a_sharded_call_compiles(given, ranks):
    model, x = given
    placement, value = ranks[0]["compiled"]
    assert placement == "Shard(dim=0)"
    assert_close(value, (x[:3] @ model.w).relu())


def test_any_other_sharding_is_gathered(given, ranks):
    model, x = given
    assert (ranks[0]["columns"]["placement"], ranks[0]["columns"]["collectives"]) == ("Replicate()", 1)
    assert_close(ranks[0]["columns"]["value"], (x[:3] @ model.w).relu())


@pytest.mark.parametrize("dim", [0, 1])
def test_shards_never_repeat_a_mask(ranks, dim):
    result = ranks[0][f"mask{dim}"]
    first, second = result["value"].chunk(2, dim)
    assert 0.45 < (first == second).float().mean() < 0.55
    assert (result["collectives"], ranks[0][f"replayed{dim}"]) == (0, True)


def test_replicas_agree_whatever_their_seeds(ranks):
    assert ranks[0]["replica"].equal(ranks[1]["replica"])
    assert 0 < ranks[0]["replica"].count_nonzero() < 64
