"""Prints the losses of one model with PyTorch's RMSNorm, and with that of the installed project."""

import json

import torch
from rms_norm import lib

import dlop

ops = dlop.torch.register(lib)


class Norm(torch.nn.RMSNorm):
    def forward(self, x):
        return ops.rms_norm(x, self.weight, eps=self.eps)


def train(norm, prepare=lambda model: model):
    torch.manual_seed(0)
    model = prepare(
        torch.nn.Sequential(
            torch.nn.Linear(8, 32), norm(32, eps=0.01), torch.nn.GELU(), torch.nn.Linear(32, 1)
        )
    )
    x = torch.randn(4, 16, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(30):
        loss = torch.nn.functional.mse_loss(model(x), x.sin().sum(-1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


losses = {
    "reference": [*train(torch.nn.RMSNorm)],
    "eager": [*train(Norm)],
    "compiled": [*train(Norm, lambda model: torch.compile(model, fullgraph=True))],
}
print(json.dumps(losses))
