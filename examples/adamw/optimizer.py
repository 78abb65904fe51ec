"""The op of adamw.cpp as a PyTorch optimiser. Its moments are f32, even for parameters in bf16."""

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


def local_parts(params: list[Any], *others: list[Any]) -> list[list[torch.Tensor]]:
    """Of DTensors, as FSDP2 makes. Elements are independent, so each process updates its own."""
    return [
        [
            each.redistribute(placements=param.placements).to_local()
            for each, param in zip(own, params, strict=True)
        ]
        for own in (params, *others)
    ]


class AdamW(torch.optim.Optimizer):
    """Each group counts its steps, and each parameter those that it missed for lack of a gradient.

    So only one number changes in a step, and torch.compile keeps that one symbolic.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "step": 0}
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with torch.no_grad():
            for group in self.param_groups:
                self.step_group(group)
        return loss

    # A scheduler would wrap `step` in a function that torch.compile cannot trace, just to set `_opt_called`.
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    _opt_called = True

    def step_group(self, group: dict[str, Any]) -> None:
        batches: dict[Any, tuple[list[torch.Tensor], ...]] = {}
        for param in group["params"]:
            if param.grad is None:
                if param in self.state:
                    self.state[param]["missed"] += 1
                continue
            state = self.state[param]
            if not state:
                state.update({name: new_moment(param) for name in MOMENTS}, missed=group["step"])
            kind = param.device, param.dtype, type(param), state["missed"]
            params, grads, means, squares = batches.get(kind) or batches.setdefault(kind, ([], [], [], []))
            params.append(param)
            grads.append(param.grad)
            means.append(state["exp_avg"])
            squares.append(state["exp_avg_sq"])
        step, settings = (
            group["step"] + 1,
            (group["lr"], *group["betas"], group["eps"], group["weight_decay"]),
        )
        for (*_, missed), lists in batches.items():
            is_sharded = hasattr(lists[0][0], "placements")
            adamw(*(local_parts(*lists) if is_sharded else lists), step - missed, *settings)
        group["step"] = step

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch's own would round the moments to their parameter's dtype."""
        super().load_state_dict(state_dict)
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for number, param in zip(saved["params"], group["params"], strict=True):
                for name in MOMENTS if number in state_dict["state"] else ():
                    self.state[param][name] = new_moment(param).copy_(state_dict["state"][number][name])
