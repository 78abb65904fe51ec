"""A model, its training, and what each of two spawned processes does for nn/test_as_modules.py."""

import torch
import torch.distributed as dist


def mlp(nn):
    """`nn` is torch.nn or dlop.nn."""
    return nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3))


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(5):
        optimiser.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimiser.step()


def work(rank, folder, model, x):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    # Tensors arrive in memory that the processes share.
    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
    train(torch.nn.parallel.DistributedDataParallel(model), x.chunk(2)[rank])
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    dist.destroy_process_group()
