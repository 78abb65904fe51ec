"""SmolLM2-135M with the ops of examples/llm put in by `substitute`, beside eager PyTorch and torch.compile.

The weights are random, so nothing is downloaded. All of our figures come before torch.compile's, which
take minutes. With `gpu`, only the step runs unless rows are named.
"""

import argparse
import contextlib
import copy
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from harness import ROOT, best_times, duration, report

import dlop.torch

ROWS = "step", "token", "search"
BATCH, NEW_TOKENS, WORDS = (4, 512), 32, 49152

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("words", nargs="*", help=f"any of {', '.join(ROWS)}, and `gpu`")
parser.add_argument("--layers", type=int, default=30)
parser.add_argument("--precision", choices=["f32", "bf16", "autocast"], help="f32, or on a GPU autocast")
parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
options = parser.parse_args()
if unknown := set(options.words) - {*ROWS, "gpu"}:
    parser.error(f"there is no row {unknown.pop()!r}")
on_gpu = "gpu" in options.words
if on_gpu and not torch.cuda.is_available():
    print("GPU: not run, since PyTorch sees none")
    sys.exit()
device = "cuda" if on_gpu else "cpu"
precision = options.precision or ("autocast" if on_gpu else "f32")
rows = [row for row in ROWS if row in options.words] or (["step"] if on_gpu else ROWS)
llm = dlop.library.compile(ROOT / "examples/llm")


def smollm2(layers: int) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        pad_token_id=2,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.LlamaForCausalLM(config).to(
            torch.bfloat16 if precision == "bf16" else torch.float32
        )


def loss_of(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda ids: model(ids, labels=ids).loss


def casting() -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device, torch.bfloat16, enabled=precision == "autocast")


def step(loss_function: Callable[[torch.Tensor], torch.Tensor], ids: torch.Tensor) -> float:
    """Forward and backward. The gradients add into those that are there."""
    with casting():
        loss = loss_function(ids)
    loss.backward()
    return loss.item()


def generate(model: Any, prompt: torch.Tensor) -> list[int]:
    with casting():
        tokens = model.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)
    return tokens[0].tolist()


def peak_bytes(work: Callable[[], object]) -> int:
    """Above what was allocated before. dlop's workspace comes from PyTorch's allocator, and so counts."""
    if on_gpu:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def megabytes(count: float) -> str:
    return f"{count / 1e6:.0f} MB"


def first_call(name: str, work: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    result = work()
    print(f"{name}, first call: {duration(time.perf_counter() - start)}", flush=True)
    return result


def report_sites(substituted: Any, **wanted: int) -> None:
    found = dlop.torch.report(substituted)
    wanted = {
        "rms_norm": 2 * options.layers + 1,
        "rope": 2 * options.layers,
        "swiglu": options.layers,
    } | wanted
    counts = ", ".join(f"{name} {found.counts.get(name, 0)} of {count}" for name, count in wanted.items())
    print(f"sites: {counts}  {'met' if found.counts == wanted else 'MISSED'}")
    for name in wanted.keys() & found.misses.keys():
        print(f"{name}: {found.misses[name]}")
    report("the search", found.seconds, "its limit", 10, 1)


class Step:
    def __init__(self, model: Any) -> None:
        self.model, self.ids = model, torch.randint(WORDS, BATCH, device=device)
        self.eager = partial(step, loss_of(model), self.ids)
        self.loss = self.eager()
        self.memory = peak_bytes(self.eager)

    def compare(self, name: str, loss_function: Any, targets: tuple[float | None, float | None]) -> None:
        work = partial(step, loss_function, self.ids)
        loss = first_call(f"{name}, a step", work)
        torch.testing.assert_close(loss, self.loss, rtol=1e-5 if precision == "f32" else 1e-2, atol=0)
        report(f"{name}, a step's peak memory", peak_bytes(work), "eager", self.memory, targets[0], megabytes)
        ours, eager = best_times(work, self.eager, rounds=10 if on_gpu else 2)
        report(f"{name}, a step at {BATCH[0]}x{BATCH[1]}", ours, "eager", eager, targets[1])

    def ours(self) -> None:
        substituted = dlop.torch.substitute(loss_of(self.model), llm)
        self.compare("substitute", substituted, (0.6, 0.8 if on_gpu else 0.9))
        report_sites(substituted, linear_cross_entropy=1)

    def compiled(self) -> None:
        self.compare("torch.compile", torch.compile(loss_of(self.model)), (None, None))


class Token:
    def __init__(self, model: Any) -> None:
        self.model, self.prompt = model, torch.randint(3, WORDS, (1, 8), device=device)

    def compare(self, name: str, model: Any, target: float | None) -> None:
        self.model.eval()
        sides = partial(generate, model, self.prompt), partial(generate, self.model, self.prompt)
        first_call(f"{name}, generate", sides[0])
        ours, eager = best_times(*sides, rounds=3 if on_gpu else 5)
        report(f"{name}, a generated token", ours / NEW_TOKENS, "eager", eager / NEW_TOKENS, target)
        self.model.train()

    def ours(self) -> None:
        substituted = dlop.torch.substitute(self.model, llm)
        self.compare("substitute", substituted, 0.85)
        report_sites(substituted)

    def compiled(self) -> None:
        compiled = copy.copy(self.model).eval()
        compiled.forward = torch.compile(self.model.forward, dynamic=True)
        self.compare("torch.compile", compiled, None)


def search_seconds(layers: int) -> float:
    substituted = dlop.torch.substitute(loss_of(smollm2(layers)), llm)
    with casting():
        substituted(torch.randint(WORDS, (4, 32), device=device))
    return dlop.torch.report(substituted).seconds


print(f"{options.layers} layers, {precision}, on {device}", flush=True)
shared = smollm2(options.layers)
measured = []
for row, kind in ("step", Step), ("token", Token):
    if row in rows:
        measured.append(kind(shared))
        measured[-1].ours()
if "search" in rows:
    few = max(options.layers // 3, 1)
    search_seconds(1)  # so that neither side pays for the process's first search
    report(
        f"the search, {options.layers} layers",
        search_seconds(options.layers),
        f"{few} layers",
        search_seconds(few),
        options.layers / few,
    )
for each in () if options.no_compile else measured:
    each.compiled()
