"""Sizes as functions of the batch and the lengths of the inputs, found from a few trial values of each."""

import functools
import itertools
from dataclasses import dataclass
from typing import TypeAlias

Dim: TypeAlias = tuple[int, ...]
"""A size in each trial."""

# Short enough for a model with a context of 8, and such that the differences of the batches, of the lengths,
# of the encoder's lengths and of their products are not proportional: a size fits at most one of them.
BATCHES: Dim = (2, 5, 3)
LENGTHS: Dim = (7, 3, 8)
ENCODER_LENGTHS: Dim = (11, 4, 6)
TRIALS = range(len(LENGTHS))


def fixed(size: int) -> Dim:
    return (size,) * len(TRIALS)


def is_fixed(dim: Dim) -> bool:
    return len(set(dim)) == 1


def is_tokens(dim: Dim) -> bool:
    """Whether an axis has one entry for each token, give or take a fixed number."""
    return is_fixed(tuple(size - length for size, length in zip(dim, LENGTHS, strict=True)))


def product(*dims: Dim) -> Dim:
    result = fixed(1)
    for dim in dims:
        result = tuple(a * b for a, b in zip(result, dim, strict=True))
    return result


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """None unless the division is exact in every trial."""
    pairs = list(zip(dividend, divisor, strict=True))
    return tuple(a // b for a, b in pairs) if all(b and a % b == 0 for a, b in pairs) else None


@dataclass(frozen=True)
class Size:
    """offset + factor * the product of those chosen among the batch, the length and the encoder's length."""

    offset: int
    factor: int = 0
    by_batch: bool = False
    by_length: bool = False
    by_encoder: bool = False


@functools.lru_cache(1024)
def fit(dim: Dim, batches: Dim, encoder_lengths: Dim) -> Size | None:
    if is_fixed(dim):
        return Size(dim[0])
    for choice in itertools.product((False, True), repeat=3):
        term = product(*itertools.compress((batches, LENGTHS, encoder_lengths), choice))
        if not is_fixed(term):
            factor = (dim[1] - dim[0]) // (term[1] - term[0])
            offsets = {size - factor * t for size, t in zip(dim, term, strict=True)}
            if len(offsets) == 1:
                return Size(offsets.pop(), factor, *choice)
    return None
