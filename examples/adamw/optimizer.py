"""The op of adamw.cpp as a PyTorch optimiser. Its moments are f32, even for parameters in bf16."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import dlop

adamw = dlop.library.compile(Path(__file__).parent).adamw
MOMENTS = ("exp_avg", "exp_avg_sq")


def new_moment(param: torch.Tensor) -> torch.Tensor:
    """It lies in memory as the parameter does, so the kernel needs no copy of either."""
    return torch.zeros_like(param, dtype=torch.float32)


class AdamW(torch.optim.Optimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with torch.no_grad():
            for group in self.param_groups:
                self.step_group(group)
        return loss

    def step_group(self, group: dict[str, Any]) -> None:
        batches = defaultdict(list)
        for param in group["params"]:
            if param.grad is not None:
                state = self.state[param]
                if not state:
                    state.update({name: new_moment(param) for name in MOMENTS}, step=0)
                batches[param.device, param.dtype, state["step"]].append((param, state))
        for (_, _, step), batch in batches.items():
            params, states = zip(*batch, strict=True)
            grads = [param.grad for param in params]
            means, squares = ([state[name] for state in states] for name in MOMENTS)
            adamw(
                params,
                grads,
                means,
                squares,
                step + 1,
                group["lr"],
                *group["betas"],
                group["eps"],
                group["weight_decay"],
            )
            for state in states:
                state["step"] = step + 1
