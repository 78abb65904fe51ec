"""Exports a language model without a cache, injects one, and generates text with the result."""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers

import dlop.onnx


class Logits(torch.nn.Module):
    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def export(model: transformers.PreTrainedModel, path: Path) -> None:
    ids = torch.ones(2, 8, dtype=torch.int64)
    names = ["input_ids", "attention_mask"]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Logits(model).eval(),
            (ids, torch.ones_like(ids)),
            path,
            input_names=names,
            output_names=["logits"],
            dynamic_axes={name: {0: "batch", 1: "sequence"} for name in [*names, "logits"]},
            dynamo=False,
        )


def generate(session: onnxruntime.InferenceSession, prompt: list[int], count: int) -> list[int]:
    """Greedily. The first step reads the prompt with an empty cache, and each later step one token."""
    cache = {
        past.name: np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32)
        for past in session.get_inputs()
        if past.name.startswith("past_key_values")
    }
    tokens, new = list(prompt), prompt
    for _ in range(count):
        inputs = {"input_ids": np.array([new]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
        logits, *present = session.run(None, inputs | cache)
        cache = dict(zip(cache, present, strict=True))
        new = [int(logits[0, -1].argmax())]
        tokens += new
    return tokens[len(prompt) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--prompt", default="The history of computing began when")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        export(model, path)
        cached = dlop.onnx.KeyValueCacheInjector().apply(onnx.load(path))
        onnx.save(cached, path, save_as_external_data=True)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    prompt = tokenizer.encode(args.prompt)
    tokens = generate(session, prompt, args.tokens)
    print(tokenizer.decode(prompt + tokens))

    model.generation_config = transformers.GenerationConfig(max_new_tokens=args.tokens, do_sample=False)
    expected = model.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()
    if tokens != expected:
        sys.exit(f"transformers generates other tokens: {tokenizer.decode(expected)!r}")
    print(f"\nAll {len(tokens)} greedy tokens equal those from transformers.")


if __name__ == "__main__":
    main()
