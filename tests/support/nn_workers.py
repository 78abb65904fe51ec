"""What each of two spawned processes does for nn/test_distributed.py."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import dlop.nn


def block(nn):
    return nn.Sequential(nn.RMSNorm(8), nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8), nn.LayerNorm(8))


def tensor_parallel(model, mesh, x):
    return parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()}), x


def tensor_parallel_alone(model, mesh, x):
    return tensor_parallel(torch.nn.Sequential(*model), mesh, x)


def sequence_parallel(model, mesh, x):
    styles = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
        "4": SequenceParallel(),
    }
    return parallelize_module(model, mesh, styles), distribute_tensor(x, mesh, [Shard(1)])


def replicated(placement):
    return lambda model, mesh, x: (distribute_module(model, mesh), distribute_tensor(x, mesh, [placement]))


def norm_alone(placement):
    return lambda model, mesh, x: replicated(placement)(model[:1], mesh, x)


def fsdp(model, mesh, x):
    return fully_shard(model, mesh=mesh), x.chunk(2)[dist.get_rank()]


def ddp(model, mesh, x):
    return torch.nn.parallel.DistributedDataParallel(model), x.chunk(2)[dist.get_rank()]


def fsdp_by_layer(model, mesh, x):
    for layer in model[1], model[3]:
        fully_shard(layer, mesh=mesh)
    return fsdp(model, mesh, x)


def fsdp_by_block(model, mesh, x):
    return fsdp(torch.nn.Sequential(fully_shard(model, mesh=mesh), torch.nn.Identity()), mesh, x)


DATA_PARALLEL = {each.__name__: each for each in (ddp, fsdp, fsdp_by_layer, fsdp_by_block)}
STYLES = {
    **{each.__name__: each for each in (tensor_parallel, tensor_parallel_alone, sequence_parallel)},
    **DATA_PARALLEL,
    **{f"norm_{dim}": norm_alone(Shard(dim)) for dim in range(2)},
    "batch": replicated(Shard(0)),
    "replicas": replicated(Replicate()),
}


def seeded(nn):
    torch.manual_seed(0)
    model = block(nn)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model, torch.randn(4, 6, 8)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor * 1).detach()


def step(model, x):
    """The output, and the gradients of the input and of each parameter."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = model(x)
    y.sin().sum().backward()
    return [y, x.grad, *(each.grad for each in model.parameters())]


def observe(nn, style, mesh):
    model, x = seeded(nn)
    parallel, x = style(model, mesh, x)
    step(parallel, x * 2)
    # The mode itself stops fusing, so the values come from a step without it.
    tensors = step(parallel, x)
    seen = {
        "placements": [repr(getattr(each, "placements", None)) for each in tensors],
        "values": [whole(each) for each in tensors],
        "plan": model.plan() if nn is dlop.nn else "",
    }
    with CommDebugMode() as mode:
        step(parallel, x)
    return seen | {"collectives": {str(op): count for op, count in mode.get_comm_counts().items()}}


def work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    results = {
        name: [observe(nn, style, mesh) for nn in (dlop.nn, torch.nn)] for name, style in STYLES.items()
    }
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
