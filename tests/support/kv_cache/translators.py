"""The decoders of two-layer random encoder-decoder models from transformers, exported without a cache."""

import functools

import torch
import transformers
from kv_cache.exports import LAYERS, VOCABULARY, export

_SHARED = {"vocab_size": VOCABULARY, "d_model": 32, "pad_token_id": 0, "eos_token_id": 2}
_T5 = {"d_kv": 8, "d_ff": 48, "num_layers": LAYERS, "num_heads": 4, "decoder_start_token_id": 0}
_BART = {
    **{f"{side}_layers": LAYERS for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    "init_std": 0.2,
    "bos_token_id": 1,
    "decoder_start_token_id": 1,
}
ARCHITECTURES = {"t5": _T5, "umt5": _T5} | dict.fromkeys(
    ("bart", "m2m_100", "marian", "pegasus", "whisper"), _BART
)


def pretend_trained_translator(architecture, attention="eager"):
    config = transformers.AutoConfig.for_model(architecture, **_SHARED, **ARCHITECTURES[architecture])
    kind = "AutoModelForSpeechSeq2Seq" if architecture == "whisper" else "AutoModelForSeq2SeqLM"
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config, attn_implementation=attention).eval()
    for name, weight in model.named_parameters():
        if "relative_attention_bias" in name:
            torch.nn.init.normal_(weight)
    return model


class DecoderLogits(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.decoder, self.head, self.names = model.get_decoder(), model.get_output_embeddings(), names

    def forward(self, inputs):
        return self.head(self.decoder(**dict(zip(self.names, inputs, strict=True)), use_cache=False)[0])


@functools.cache
def exported_decoder(architecture, exporter="tracer", attention="eager", has_mask=False):
    """`attention` is eager, sdpa, or operator for ONNX's Attention. Copy the result before an edit."""
    model = pretend_trained_translator(architecture, "eager" if attention == "eager" else "sdpa")
    names = ["input_ids", "encoder_hidden_states"]
    names += ["encoder_attention_mask"] * (architecture != "whisper") + ["attention_mask"] * has_mask
    return export(DecoderLogits(model, names), names, exporter, 23 if attention == "operator" else 18)
