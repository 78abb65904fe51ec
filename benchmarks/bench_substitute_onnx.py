"""SmolLM2-135M in ONNX Runtime with examples/llm's ops, beside the original; and the search's cost."""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from bench_kv_cache import deepened, export
from harness import ROOT, best_times, report

import dlop.onnx
import dlop.onnxruntime
from dlop._cli import main

FOLDER = ROOT / "build" / "bench" / "substitute_onnx"
EXPORTERS = ("tracer", "dynamo")
LAYERS, CONTEXT = 30, 128
SITES = {"rms_norm": 2 * LAYERS + 1, "rope": 2 * LAYERS, "swiglu": LAYERS}
LLM = dlop.library.compile(ROOT / "examples" / "llm")


def prepare() -> None:
    """Exports the models and gives them a cache, on the first run only."""
    if (FOLDER / "small.onnx").exists():
        return
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            name = "HuggingFaceTB/SmolLM2-135M-Instruct"
            self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits

    FOLDER.mkdir(parents=True, exist_ok=True)
    module, ids = Logits().eval(), torch.ones(2, 5, dtype=torch.int64)
    export(module.model, FOLDER / "tracer.onnx")
    with warnings.catch_warnings(action="ignore"):
        axes = [{0: "batch", 1: "sequence"}] * 2
        torch.onnx.export(
            module, (ids, ids.clone()), FOLDER / "dynamo.onnx", dynamic_shapes=axes, verbose=False
        )
    for exporter in EXPORTERS:
        files = (str(FOLDER / f"{exporter}{suffix}.onnx") for suffix in ("", "-cached"))
        assert main(["kv-cache", "--no-verify", *files]) == 0

    sizes = {"vocab_size": 97, "hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes)
    export(transformers.LlamaForCausalLM(config), FOLDER / "small.onnx")


def load(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Otherwise each session's idle threads spin on the cores that the next one is timed on.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3
    dlop.onnxruntime.register(LLM, options)
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def step(session: onnxruntime.InferenceSession, new: int) -> Callable[[], list[np.ndarray]]:
    random = np.random.default_rng(0)
    feeds = {
        past.name: random.standard_normal((1, past.shape[1], CONTEXT - new, past.shape[3]), np.float32)
        for past in session.get_inputs()
        if past.name.startswith("past")
    }
    feeds["input_ids"] = random.integers(1000, size=(1, new))
    feeds["attention_mask"] = np.ones((1, CONTEXT), np.int64)
    return lambda: session.run(None, feeds)


def generation() -> None:
    for exporter in EXPORTERS:
        original, fast = FOLDER / f"{exporter}-cached.onnx", FOLDER / "fast.onnx"
        found = dlop.onnx.substitute_file(original, fast, LLM)
        is_met = found.counts.items() >= SITES.items() and found.seconds <= 10
        print(
            f"SmolLM2-135M, {exporter}: {found.counts} in {found.seconds:.1f} s  "
            f"target every norm, RoPE and SwiGLU in 10 s  {'met' if is_met else 'MISSED'}"
        )
        # Two sessions of one file differ by up to 5%, so each side gets the best of three.
        sessions = [load(path) for path in (fast, original) * 3]
        for work, new, target in (("one token", 1, 1), (f"a prompt of {CONTEXT} tokens", CONTEXT, None)):
            sides = [step(session, new) for session in sessions]
            np.testing.assert_allclose(sides[0]()[0], sides[1]()[0], atol=1e-2)
            ours, peer = np.reshape(best_times(*sides, rounds=40 if new == 1 else 5), (3, 2)).min(axis=0)
            report(f"SmolLM2-135M, {exporter}, {work}", ours, "the original file", peer, at_most=target)


def depth() -> None:
    def seconds(layers: int) -> float:
        found = []
        dlop.onnx.substitute(deepened(onnx.load(FOLDER / "small.onnx"), layers), LLM, report=found.append)
        assert found[0].counts["swiglu"] == layers
        return found[0].seconds

    report("the search in 120 layers of a Llama", seconds(120), "30 layers", seconds(30), at_most=4)


if __name__ == "__main__":
    prepare()
    parts = {part.__name__: part for part in (prepare, generation, depth)}
    for name in sys.argv[1:] or ("generation", "depth"):
        parts[name]()
