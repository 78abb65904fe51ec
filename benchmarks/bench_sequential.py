"""A GPT layer, forward and backward: dlop.nn fused and unfused, PyTorch eager, and torch.compile.

Every side has the same weights, and PyTorch's own attention. A GPU's rows run only where there is one.
With the argument `gpu`, only those run.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from harness import ROOT, best_times, duration

import dlop.nn

# A real module, since torch.compile in PyTorch 2.11 imports that of each function it traces.
sys.path.append(str(ROOT / "examples/gpt2"))
EXAMPLE = vars(importlib.import_module("gpt2"))
Step = Callable[[], None]


class Target(NamedTuple):
    side: str
    peers: tuple[str, ...]  # the fastest of these counts
    speed_up: float


class Case(NamedTuple):
    device: str
    shape: tuple[int, int, int]  # batch, tokens, hidden
    targets: list[Target]


CASES = [
    Case(
        "cpu",
        (1, 32, 128),
        [Target("fused", ("compiled",), 1 / 0.75), Target("fused", ("eager", "compiled"), 1.5)],
    ),
    Case(
        "cpu",
        (1, 128, 768),
        [Target("fused", ("eager",), 1 / 0.85), Target("fused", ("eager", "compiled"), 1)],
    ),
    Case("cuda", (1, 128, 768), [Target("fused", ("eager",), 2.5)]),
    Case(
        "cuda",
        (8, 1024, 768),
        [
            Target("fused", ("unfused",), 1.15),
            Target("unfused", ("eager",), 1),
            Target("fused", ("eager",), 1.3),
        ],
    ),
    Case(
        "cuda", (4, 2048, 4096), [Target("fused", ("compiled",), 1), Target("fused, FP8", ("fused",), 1.25)]
    ),
]


class TorchBlock(torch.nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        nn = torch.nn
        attention = EXAMPLE["Attention"](heads)
        self.attend = nn.Sequential(
            nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden), attention, nn.Linear(hidden, hidden)
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 4 * hidden),
            nn.GELU("tanh"),
            nn.Linear(4 * hidden, hidden),
        )

    def forward(self, x: torch.Tensor) -> Any:
        x = x + self.attend(x)
        return x + self.mlp(x)


def steps_for(case: Case) -> dict[str, Step]:
    hidden, dtype = case.shape[2], torch.float32 if case.device == "cpu" else torch.bfloat16
    heads = hidden // (128 if hidden > 1024 else 64)
    eager = TorchBlock(hidden, heads).to(case.device, dtype)
    x = torch.randn(case.shape, device=case.device, dtype=dtype, requires_grad=True)
    grad_y = torch.randn_like(x)

    def ours(fuse: bool) -> Any:
        block = EXAMPLE["Block"](hidden, heads, fuse).to(case.device, dtype)
        block.load_state_dict(dict(zip(block.state_dict(), eager.state_dict().values(), strict=True)))
        return block

    def step_of(model: Any, precision: Callable[[], Any] | None = None) -> Step:
        leaves = [x, *model.parameters()]

        def step() -> None:
            with precision() if precision else contextlib.nullcontext():
                y = model(x)
            y.backward(grad_y)
            for leaf in leaves:
                leaf.grad = None

        if precision is None:
            tolerance = 1e-3 if dtype == torch.float32 else 0.2
            mine, theirs = (torch.autograd.grad(each(x), x, grad_y) for each in (model, eager))
            torch.testing.assert_close(mine, theirs, atol=tolerance, rtol=tolerance)
        return step

    torch.compiler.reset()
    steps = {"fused": step_of(ours(True)), "unfused": step_of(ours(False))}
    if case.device == "cuda":
        steps |= {
            "fused, FP8": step_of(ours(True), dlop.nn.fp8),
            "unfused, FP8": step_of(ours(False), dlop.nn.fp8),
        }
    return steps | {
        "eager": step_of(eager),
        "compiled": step_of(torch.compile(eager, dynamic=False, fullgraph=True)),
    }


def peak_bytes(step: Step, device: str) -> int:
    """The most that PyTorch's allocator holds during a step, beyond what it held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        step()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda each: each.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def seconds_for(steps: dict[str, Step], device: str) -> dict[str, float]:
    if device == "cpu":
        return dict(zip(steps, best_times(*steps.values(), rounds=40, round_seconds=0.03), strict=True))
    queued = 10

    def finished(step: Step) -> Step:
        def work() -> None:
            for _ in range(queued):
                step()
            torch.cuda.synchronize()

        return work

    times = best_times(*map(finished, steps.values()), rounds=7)
    return {side: seconds / queued for side, seconds in zip(steps, times, strict=True)}


def main() -> None:
    print(f"{'Work':<24}{'Side':<14}{'Time':>9}{'Over eager':>12}{'Peak memory':>14}  Targets")
    for case in CASES:
        if sys.argv[1:] == ["gpu"] and case.device == "cpu":
            continue
        work = f"{'CPU f32' if case.device == 'cpu' else 'GPU bf16'}, {'x'.join(map(str, case.shape))}"
        if case.device == "cuda" and not torch.cuda.is_available():
            print(f"{work:<24}not run: no GPU")
            continue
        steps = steps_for(case)
        times = seconds_for(steps, case.device)
        peaks = {side: peak_bytes(step, case.device) for side, step in steps.items()}
        for side, seconds in times.items():
            verdicts = []
            for _, peers, wanted in (target for target in case.targets if target.side == side):
                gain = min(times[peer] for peer in peers) / seconds
                verdict = "met" if gain >= wanted else "MISSED"
                verdicts.append(f"{gain:.2f}x {' and '.join(peers)}, target >= {wanted:.3g} {verdict}")
            if side == "fused":
                verdicts.append(f"memory <= eager's {'met' if peaks[side] <= peaks['eager'] else 'MISSED'}")
            print(
                f"{work:<24}{side:<14}{duration(seconds):>9}{times['eager'] / seconds:>11.2f}x"
                f"{peaks[side] / 2**20:>10.2f} MiB  {'; '.join(verdicts)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
