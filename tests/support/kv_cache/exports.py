"""Two-layer random models from transformers, exported without a cache."""

import copy
import functools
import tempfile
import warnings
from pathlib import Path

import onnx
import torch
import transformers

VOCABULARY = 97
LAYERS = 2
SWITCH = 20
"""Past this many tokens, the models that rescale their rotary frequencies do so."""

# The default initializer_range of 0.02 makes attention so flat that a wrong position goes unseen.
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GQA = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
_ALTERNATING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 5.0, 9.0, 20.0],
}
ARCHITECTURES = {
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "codegen": {"rotary_dim": 4},
    "gpt2": {},
    "llama": _GQA,
    "mistral": {**_GQA, "sliding_window": 4},
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5},
    "bloom": {},
    "qwen2": _GQA,
    "qwen3": _GQA,
    "phi": {"intermediate_size": 48},
    "phi3": {"intermediate_size": 48, "num_key_value_heads": 2},
    "gemma": {**_GQA, "num_key_value_heads": 1},
    "gemma2": {**_GQA, **_ALTERNATING},
    "gemma3_text": {**_GQA, **_ALTERNATING},
    "falcon": {},
    "falcon/new": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gptj": {"rotary_dim": 4},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "window_size": 4,
        "max_position_embeddings": 128,
    },
    "gpt_bigcode": {},
    "mpt": {"max_seq_len": 128},
    "stablelm": {"intermediate_size": 48, "num_key_value_heads": 2},
    "starcoder2": {**_GQA, "sliding_window": 4},
    "olmo2": _GQA,
    "cohere": _GQA,
    "granite": _GQA,
    "xglm": {"ffn_dim": 48, "init_std": 0.2},
    "biogpt": {"intermediate_size": 48},
    "openai-gpt": {},
    "mixtral": {**_GQA, "num_local_experts": 4, "experts_implementation": "batched_mm"},
    "gpt_oss": {**_GQA, **_ALTERNATING, "num_local_experts": 4, "experts_implementation": "batched_mm"},
    "deepseek_v3": {
        "intermediate_size": 48,
        "num_key_value_heads": 4,
        "kv_lora_rank": 12,
        "q_lora_rank": 12,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
    "phi3/longrope": {
        "intermediate_size": 48,
        "max_position_embeddings": 4 * SWITCH,
        "original_max_position_embeddings": SWITCH,
        "rope_parameters": _LONGROPE,
    },
    "phi3/128k": {
        "intermediate_size": 48,
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "rope_parameters": _LONGROPE,
    },
    "llama/ntk": {
        **_GQA,
        "max_position_embeddings": SWITCH,
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0},
    },
    "bert": {"intermediate_size": 48},
    "lfm2": {**_GQA, "layer_types": ["conv", "full_attention"]},
}
RESCALING = ("phi3/longrope", "phi3/128k", "llama/ntk")


def pretend_trained(architecture, attention="eager", **overrides):
    settings = copy.deepcopy(_SHARED | ARCHITECTURES[architecture] | overrides)
    config = transformers.AutoConfig.for_model(architecture.partition("/")[0], **settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


class Logits(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), use_cache=False).logits


def export(module, names, exporter, opset=18, dynamic=True, length=6):
    """`module` takes one list, of the tensors called `names`."""
    examples = {
        "encoder_hidden_states": torch.randn(2, 5, 32),
        "encoder_attention_mask": torch.tensor([[1, 1, 1, 0, 0], [1] * 5]),
        "input_ids": torch.randint(3, VOCABULARY, (2, length)),
        "attention_mask": torch.tensor([[0] + [1] * (length - 1), [1] * length]),
        "position_ids": torch.arange(length).repeat(2, 1),
    }
    options = {"input_names": names, "output_names": ["logits"], "opset_version": opset, "verbose": False}
    if exporter == "dynamo":
        axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
        options["dynamic_shapes"] = ([axes] * len(names),) if dynamic else None
    elif dynamic:
        options["dynamic_axes"] = {
            name: {0: "batch", 1: "source" if "encoder" in name else "sequence"}
            for name in [*names, "logits"]
        }
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"), torch.no_grad():
        path = Path(folder, "model.onnx")
        arguments = ([examples[name] for name in names],)
        torch.onnx.export(module.eval(), arguments, path, dynamo=exporter == "dynamo", **options)
        return onnx.load(path)


@functools.cache
def exported(architecture, exporter="tracer", attention="eager", dtype="f32", inputs="mask", layers=LAYERS):
    """`attention` is eager, sdpa, or operator for ONNX's Attention; `inputs` is like "mask+positions".

    Tests share the result, so copy it before an edit.
    """
    model = pretend_trained(
        architecture, "eager" if attention == "eager" else "sdpa", num_hidden_layers=layers
    )
    names = ["input_ids"]
    names += ["attention_mask"] * ("mask" in inputs) + ["position_ids"] * ("positions" in inputs)
    module = Logits(model.half() if dtype == "f16" else model, names)
    # The tracer records the rescaling of dynamic NTK only if its example is long enough to need it.
    length = SWITCH + 1 if architecture == "llama/ntk" else 6
    return export(module, names, exporter, 23 if attention == "operator" else 18, length=length)
