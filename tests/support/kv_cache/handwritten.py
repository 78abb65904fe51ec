"""Small decoders in the styles that people write by hand, and some that only look like decoders."""

import functools
import math

import torch
from kv_cache.exports import LAYERS, VOCABULARY, export
from torch import nn
from torch.nn import functional

WIDTH, HEADS, SIZE, CONTEXT = 32, 4, 8, 16


def heads(x):
    return x.view(x.shape[0], x.shape[1], -1, SIZE).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], WIDTH)


def later(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)


def buffered_mask(q, k, v, layer):
    length = q.shape[1]
    scores = heads(q) @ heads(k).transpose(-2, -1) * (1.0 / math.sqrt(SIZE))
    scores = scores.masked_fill(layer.bias[:, :, :length, :length] == 0, float("-inf"))
    return merged(scores.softmax(-1) @ heads(v))


def is_causal(q, k, v, layer):
    return merged(functional.scaled_dot_product_attention(heads(q), heads(k), heads(v), is_causal=True))


def grouped(q, k, v, layer):
    k, v = (heads(x[..., :16]) for x in (k, v))
    return merged(functional.scaled_dot_product_attention(heads(q), k, v, is_causal=True, enable_gqa=True))


def interleaved(q, k, v, layer):
    k, v = (heads(x[..., :16]).repeat_interleave(2, dim=1) for x in (k, v))
    return merged(functional.scaled_dot_product_attention(heads(q), k, v, is_causal=True))


def einsum(q, k, v, layer):
    batch, length, _ = q.shape
    q, k, v = (x.view(batch, length, HEADS, SIZE) for x in (q, k, v))
    scores = torch.einsum("bthd,bshd->bhts", q, k / SIZE**0.5) + torch.full((length, length), -1e4).triu(1)
    return torch.einsum("bhts,bshd->bthd", scores.softmax(-1), v).reshape(batch, length, WIDTH)


def queries_merged_with_heads(q, k, v, layer):
    batch, length, _ = q.shape
    scores = q.reshape(batch, length * HEADS, SIZE) @ k[..., :SIZE].transpose(1, 2)
    scores = scores.view(batch, length, HEADS, length).masked_fill(later(q)[:, None], -1e9).softmax(-1)
    return (scores.view(batch, length * HEADS, length) @ v[..., :SIZE]).view(batch, length, WIDTH)


def mask_merged_with_heads(q, k, v, layer):
    batch, length, _ = q.shape
    scores = q.reshape(batch, length * HEADS, SIZE) @ k[..., :SIZE].transpose(1, 2)
    mask = later(q)[:, None].expand(length, HEADS, length).reshape(length * HEADS, length)
    return (scores.masked_fill(mask, -1e9).softmax(-1) @ v[..., :SIZE]).view(batch, length, WIDTH)


def sequence_first(q, k, v, layer):
    batch, length, _ = q.shape
    mask = later(q)
    q, k, v = (x.transpose(0, 1).reshape(length, batch * HEADS, SIZE).transpose(0, 1) for x in (q, k, v))
    weights = torch.bmm(q, k.transpose(1, 2)).masked_fill(mask, -1e9).softmax(-1)
    return torch.bmm(weights, v).transpose(0, 1).reshape(length, batch, WIDTH).transpose(0, 1)


def rotary_in_place(q, k, v, layer):
    angles = torch.arange(q.shape[1])[:, None] * torch.tensor([1.0, 0.3, 0.1, 0.03])

    def rotated(x):
        result = torch.zeros_like(x)
        result[..., 0::2] = x[..., 0::2] * angles.cos() - x[..., 1::2] * angles.sin()
        result[..., 1::2] = x[..., 0::2] * angles.sin() + x[..., 1::2] * angles.cos()
        return result

    scores = rotated(heads(q)) @ rotated(heads(k)).transpose(2, 3)
    return merged(scores.masked_fill(later(q), -1e9).softmax(-1) @ heads(v))


def relative_bias(q, k, v, layer):
    distance = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    scores = heads(q) @ heads(k).transpose(2, 3) + layer.relative(distance.clamp(0, 5)).permute(2, 0, 1)
    return merged(scores.masked_fill((distance < 0) | (distance > 6), -1e9).softmax(-1) @ heads(v))


def mask_written_in_place(q, k, v, layer):
    length = q.shape[1]
    mask = torch.full((length, length), -1e9).triu(1)[None, None].expand(q.shape[0], 1, -1, -1).clone()
    mask[:, :, :, :length] = mask[:, :, :, :length] * 0.5
    return merged((heads(q) @ heads(k).transpose(2, 3) + mask).softmax(-1) @ heads(v))


def squeezed(q, k, v, layer):
    q, k, v = (piece.squeeze(2) for piece in torch.stack((q, k, v), 2).split(1, 2))
    return buffered_mask(q, k, v, layer)


def unmasked(q, k, v, layer):
    return merged((heads(q) @ heads(k).transpose(2, 3)).softmax(-1) @ heads(v))


def one_token_ahead(q, k, v, layer):
    mask = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril(1)
    return merged(functional.scaled_dot_product_attention(heads(q), heads(k), heads(v), mask))


def linear_attention(q, k, v, layer):
    return merged((heads(q) @ heads(k).transpose(2, 3)).masked_fill(later(q), 0) @ heads(v))


class Layer(nn.Module):
    def __init__(self, attend, mix):
        super().__init__()
        self.attend, self.mix = attend, mix
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.ReLU(), nn.Linear(48, WIDTH))
        self.relative = nn.Embedding(6, HEADS)
        self.register_buffer("bias", torch.ones(1, 1, CONTEXT, CONTEXT).tril())

    def forward(self, x):
        x = x + self.attend(*self.qkv(self.norm(x)).split(WIDTH, dim=2), self)
        return x + self.mlp(self.mix(x))


class TorchLayer(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(WIDTH, HEADS, 48, batch_first=True)

    def forward(self, x):
        return super().forward(x, later(x), is_causal=True)


class Decoder(nn.Module):
    def __init__(self, attend=buffered_mask, mix=lambda x: x, keep=lambda x: x, context=CONTEXT):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(context, WIDTH)
        self.layers = nn.Sequential(*(Layer(attend, mix) if attend else TorchLayer() for _ in range(LAYERS)))
        self.head, self.keep = nn.Linear(WIDTH, VOCABULARY), keep

    def forward(self, inputs):
        x = self.tokens(inputs[0]) + self.positions(torch.arange(inputs[0].shape[1]))
        return self.head(self.keep(self.layers(x)))


@functools.cache
def handwritten(attend=buffered_mask, exporter="tracer", opset=18, dynamic=True, **parts):
    return export(Decoder(attend, **parts), ["input_ids"], exporter, opset, dynamic)
