"""What each of two spawned processes does for torch/test_distributed.py."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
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


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimiser.zero_grad()
        model(x).backward()
        optimiser.step()
    return [parameter.detach() for parameter in model.parameters()]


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

    torch.manual_seed(0)
    for dim in 0, 1:
        ones = place(torch.ones(64, 64, requires_grad=True), Shard(dim))
        results[f"mask{dim}"] = counted(lambda ones=ones: dropout(ones))
        y = dropout(ones)
        results[f"replayed{dim}"] = torch.autograd.grad(y.sum(), ones)[0].full_tensor().equal(y.full_tensor())
    torch.manual_seed(dist.get_rank())
    results["replica"] = dropout(place(torch.ones(64), Replicate())).to_local()
    return results


def work(rank, folder, model, x, dropout, training):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    results = shard(init_device_mesh("cpu", (2,)), model, x, dropout, training)
    model.w.data, model.bias.data = model.w.data.clone(), model.bias.data.clone()  # out of shared memory
    results["trained"] = train(torch.nn.parallel.DistributedDataParallel(model), x.chunk(2)[rank])
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
