"""DTensor, FSDP2 and DDP on two real processes, beside torch.nn."""

import nn_workers as workers
import pytest
import torch
from torch.testing import assert_close


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(workers.work, (folder,), 2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("style", workers.STYLES)
def test_it_computes_what_one_process_does_and_communicates_as_torch_nn_does(style, ranks):
    model, x = workers.seeded(torch.nn)
    y, grad_x, *grads = workers.step(model[:1] if style.startswith("norm") else model, x)
    for rank, (ours, theirs) in enumerate(results[style] for results in ranks):
        expected = [y, grad_x, *grads]
        if style in workers.DATA_PARALLEL:
            expected = [y.chunk(2)[rank], grad_x.chunk(2)[rank], *(grad / 2 for grad in grads)]
        assert_close(ours["values"], expected, atol=1e-4, rtol=1e-4)
        assert (ours["placements"], ours["collectives"]) == (theirs["placements"], theirs["collectives"])


@pytest.mark.parametrize("style", ["tensor_parallel", "tensor_parallel_alone"])
def test_columns_then_rows_take_one_all_reduce_in_each_direction(style, ranks):
    assert ranks[0][style][0]["collectives"] == {"c10d_functional.all_reduce": 2}


def test_the_plan_tells_which_steps_stay_fused(ranks):
    plans = {style: ours["plan"] for style, (ours, _) in ranks[0].items()}
    assert "dlop.linear_gelu" in plans["fsdp"]
    assert "dlop.linear_gelu" in plans["fsdp_by_block"]
    assert "not fused, since a tensor is of the class DTensor" in plans["batch"]
    assert "Linear\n  called by itself, since it has a hook" in plans["tensor_parallel"]


@pytest.mark.parametrize("dim", range(2))
def test_a_norm_stays_as_it_was_sharded(dim, ranks):
    assert ranks[0][f"norm_{dim}"][0]["placements"][0] == f"(Shard(dim={dim}),)"
