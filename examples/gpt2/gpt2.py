"""Rebuilds distilgpt2's blocks from `dlop.nn.Sequential`s around PyTorch's attention, and fine-tunes it.

python examples/gpt2/gpt2.py
"""

import copy
from typing import Any

import torch

from dlop import nn

MODEL = "distilbert/distilgpt2"
TEXT = (
    "An operator is written once and compiled once. The same file then serves every framework that can load "
    "it, on the processor and on the graphics card, and no one has to build it again."
)


class Attention(torch.nn.Module):
    """Causal self-attention on queries, keys and values that lie side by side."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(2, (3, self.heads, -1)).unbind(2))
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return y.transpose(1, 2).flatten(2)


class Block(torch.nn.Module):
    """Each residual branch leaves one Sequential as an extra output, and joins the next as an extra input."""

    def __init__(self, hidden: int, heads: int, fuse: bool = True) -> None:
        super().__init__()
        self.attend = nn.Sequential(
            nn.MakeExtraOutput(),
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 3 * hidden),
            Attention(heads),
            fuse=fuse,
        )
        self.expand = nn.Sequential(
            nn.Linear(hidden, hidden),
            nn.Add(),
            nn.MakeExtraOutput(),
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 4 * hidden),
            nn.GELU("tanh"),
            fuse=fuse,
        )
        self.contract = nn.Sequential(nn.Linear(4 * hidden, hidden), nn.Add(), fuse=fuse)

    def forward(self, x: torch.Tensor) -> Any:
        return self.contract(*self.expand(*self.attend(x)))


def block_like(original: Any) -> Block:
    block = Block(original.attn.embed_dim, original.attn.num_heads)
    attention, mlp = original.attn, original.mlp
    theirs = original.ln_1, attention.c_attn, attention.c_proj, original.ln_2, mlp.c_fc, mlp.c_proj
    ours = (module for module in block.modules() if isinstance(module, nn.LayerNorm | nn.Linear))
    for module, source in zip(ours, theirs, strict=True):
        # GPT-2 stores its matrices transposed.
        module.load_state_dict({"weight": source.weight.t(), "bias": source.bias})
    return block


class FusedGPT2(torch.nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        parts = original.transformer
        self.tokens, self.positions, self.norm = copy.deepcopy((parts.wte, parts.wpe, parts.ln_f))
        self.blocks = torch.nn.Sequential(*map(block_like, parts.h))

    def forward(self, ids: torch.Tensor) -> Any:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return self.norm(self.blocks(x)) @ self.tokens.weight.T


def pretrained() -> tuple[Any, torch.Tensor]:
    """The model with its dropout off, and the text's tokens."""
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval(), ids


def fine_tune(model: torch.nn.Module, ids: torch.Tensor, steps: int) -> list[float]:
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    losses = []
    for _ in range(steps):
        result = model(ids[:, :-1])
        loss = torch.nn.functional.cross_entropy(getattr(result, "logits", result)[0], ids[0, 1:])
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    original, ids = pretrained()
    fused = FusedGPT2(original)
    with torch.no_grad():
        print(f"largest difference in the logits: {(fused(ids) - original(ids).logits).abs().max():.1e}")
    print("step  PyTorch    dlop")
    for step, losses in enumerate(zip(fine_tune(original, ids, 20), fine_tune(fused, ids, 20), strict=True)):
        print(f"{step:4}  {losses[0]:7.4f} {losses[1]:7.4f}")
    print(fused.get_submodule("blocks.0.expand").plan())  # type: ignore[operator]


if __name__ == "__main__":
    main()
