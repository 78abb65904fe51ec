"""What each of two spawned processes does for torch/test_distributed.py."""

import copy
import runpy
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from toolchain import ROOT
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import dlop


class Model(torch.nn.Module):
    """It holds a library and a PyTorch operator, which reach a worker by pickle."""

    def __init__(self, lib, square):
        super().__init__()
        self.lib, self.square = lib, square
        self.w, self.bias = torch.nn.Parameter(torch.randn(4, 3)), torch.nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.square(self.lib.gemm_relu(x, self.w, self.bias) - 1).mean()


def train(model, x, kind=torch.optim.SGD):
    optimiser = kind(model.parameters(), lr=0.1)
    for _ in range(5):
        optimiser.zero_grad()
        model(x).backward()
        optimiser.step()
    return [parameter.detach() for parameter in model.parameters()]


def declared(mesh):
    """Standard ops beside PyTorch's: for each, the placements, the collectives, and the whole values."""
    ops = dlop.library.load(Path(dlop.__file__).with_name("lib") / "dlop/ops.so")
    torch.manual_seed(0)
    x, up, down = (
        torch.randn(3, 6, 8),
        (torch.randn(5, 8), torch.randn(5)),
        (torch.randn(8, 5), torch.randn(8)),
    )

    def parallel(linear, x, w1, b1, w2, b2):
        return linear(linear(x, w1, b1).tanh(), w2, b2).redistribute(placements=[Replicate()])

    def run(function, tensors, placements):
        inputs = [
            distribute_tensor(each, mesh, [place]).requires_grad_()
            for each, place in zip(tensors, placements, strict=True)
        ]
        with CommDebugMode() as mode:
            y = function(*inputs)
            results = y, *torch.autograd.grad((y * y).sum(), inputs)
        counts = {str(name): count for name, count in mode.get_comm_counts().items()}
        return (
            [repr(each.placements) for each in results],
            counts,
            [each.full_tensor().detach() for each in results],
        )

    split = (x, *up, *down), (Replicate(), Shard(0), Shard(0), Shard(1), Replicate())
    results = {"linear": [run(partial(parallel, each), *split) for each in (ops.linear, F.linear)]}
    norms = (
        (lambda x, w: ops.rms_norm(x, w, [8], 1e-3)),
        (lambda x, w: x * (x * x).mean(-1, True).add(1e-3).rsqrt() * w),
    )
    for dim in 0, 1:
        results[f"norm{dim}"] = [run(each, (x, down[1]), (Shard(dim), Replicate())) for each in norms]
    return results


def shard(mesh, model, x, dropout, training):
    """Each entry is a result, and the collectives that it took."""

    def counted(work):
        with CommDebugMode() as mode:
            result = work()
        return {
            "placement": repr(result.placements[0]),
            "collectives": mode.get_total_counts(),
            "value": result.full_tensor().detach(),
        }

    def place(tensor, placement):
        return distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_(tensor.requires_grad)

    gemm_relu, results = dlop.torch.register(model.lib).gemm_relu, {}
    a, w = place(x[:3], Shard(0)), place(model.w, Replicate())
    results["batch"] = counted(lambda: gemm_relu(a, w))
    results["direct"] = counted(lambda: model.lib.gemm_relu(a, w.detach()))
    results["grad"] = counted(lambda: torch.autograd.grad(gemm_relu(a, w).sum(), w)[0])
    y = torch.compile(lambda a, w: gemm_relu(a, w), backend="aot_eager", fullgraph=True)(a, w)
    results["compiled"] = repr(y.placements[0]), y.full_tensor().detach()
    with torch.inference_mode():
        frozen = place(x[:3], Shard(0)), place(model.w.detach(), Replicate())
        results["inference"] = counted(lambda: gemm_relu(*frozen))
    columns = place(x[:3], Shard(2))
    results["columns"] = counted(lambda: gemm_relu(columns, w))
    results["summed"] = counted(lambda: training.total(a))
    totals = place(torch.zeros(3, 5, 4), Shard(0))
    results["written"] = counted(lambda: training.accumulate(totals, a) or totals)

    results["declared"] = declared(mesh)

    torch.manual_seed(0)
    for dim in 0, 1:
        ones = place(torch.ones(64, 64, requires_grad=True), Shard(dim))
        results[f"mask{dim}"] = counted(lambda ones=ones: dropout(ones))
        y = dropout(ones)
        results[f"replayed{dim}"] = torch.autograd.grad(y.sum(), ones)[0].full_tensor().equal(y.full_tensor())
    torch.manual_seed(dist.get_rank())
    results["replica"] = dropout(place(torch.ones(64), Replicate())).to_local()
    return results


def written_with_gradient(mesh, real, x):
    leaf = distribute_tensor(x, mesh, [Shard(1)]).requires_grad_()
    hidden = leaf * 2
    with CommDebugMode() as mode:
        real.exponentiate(hidden)
    (gradient,) = torch.autograd.grad((hidden * leaf).sum(), leaf)
    return mode.get_total_counts(), hidden.full_tensor().detach(), gradient.full_tensor()


def work(rank, folder, model, x, dropout, training, real):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    results = shard(mesh, model, x, dropout, training)
    results["through_write"] = written_with_gradient(mesh, real, x)
    model.w.data, model.bias.data = model.w.data.clone(), model.bias.data.clone()  # out of shared memory
    sharded = fully_shard(copy.deepcopy(model), mesh=mesh)
    results["fsdp"] = [each.full_tensor() for each in train(sharded, x.chunk(2)[rank])]
    adamw = runpy.run_path(ROOT / "examples/adamw/optimizer.py")["AdamW"]
    sharded = fully_shard(copy.deepcopy(model), mesh=mesh)
    results["adamw"] = [each.full_tensor() for each in train(sharded, x.chunk(2)[rank], adamw)]
    results["trained"] = train(torch.nn.parallel.DistributedDataParallel(model), x.chunk(2)[rank])
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
