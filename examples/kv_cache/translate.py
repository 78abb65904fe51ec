"""Exports a translation model's decoder without a cache, injects one, and translates with the result."""

import argparse
import io
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
import transformers

import dlop.onnx


class Decoder(torch.nn.Module):
    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, encoder_hidden_states: torch.Tensor) -> torch.Tensor:
        return self.model(
            decoder_input_ids=input_ids,
            decoder_attention_mask=torch.ones_like(input_ids),
            encoder_outputs=(encoder_hidden_states,),
            use_cache=False,
        ).logits


def export(model: transformers.PreTrainedModel) -> onnx.ModelProto:
    file = io.BytesIO()
    axes = {"input_ids": "sequence", "encoder_hidden_states": "encoder_sequence", "logits": "sequence"}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Decoder(model).eval(),
            (torch.ones(2, 8, dtype=torch.int64), torch.ones(2, 5, model.config.d_model)),
            file,
            input_names=["input_ids", "encoder_hidden_states"],
            output_names=["logits"],
            dynamic_axes={name: {0: "batch", 1: length} for name, length in axes.items()},
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def decode(
    session: onnxruntime.InferenceSession, encoded: np.ndarray, start: list[int], end: int
) -> list[int]:
    """Greedily. Only the first step returns the encoder's keys and values, so the others keep those."""
    cache = {
        past.name: np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32)
        for past in session.get_inputs()
        if past.name.startswith("past_key_values")
    }
    tokens, new = list(start), start
    while new != [end] and len(tokens) < 200:
        inputs = {"input_ids": np.array([new]), "encoder_hidden_states": encoded}
        logits, *present = session.run(None, inputs | cache)
        cache |= {name: tensor for name, tensor in zip(cache, present, strict=True) if tensor.size}
        new = [int(logits[0, -1].argmax())]
        tokens += new
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="google-t5/t5-small", help="a hub name or a folder")
    parser.add_argument("--text", default="translate English to German: The garden is small, but I like it.")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model, dtype=torch.float32)
    cached = dlop.onnx.KeyValueCacheInjector().apply(export(model))
    session = onnxruntime.InferenceSession(cached.SerializeToString(), providers=["CPUExecutionProvider"])

    source = torch.tensor([tokenizer.encode(args.text)])
    encoded = model.get_encoder()(source).last_hidden_state.numpy(force=True)
    tokens = decode(session, encoded, [model.config.decoder_start_token_id], model.config.eos_token_id)
    print(tokenizer.decode(tokens, skip_special_tokens=True))

    expected = model.generate(source, max_length=200, num_beams=1, do_sample=False)[0].tolist()
    if tokens != expected:
        sys.exit(f"transformers generates other tokens: {tokenizer.decode(expected)!r}")
    print(f"\nAll {len(tokens)} greedy tokens equal those from transformers.")


if __name__ == "__main__":
    main()
