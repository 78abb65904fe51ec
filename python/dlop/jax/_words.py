"""What a call reads at run time besides its tensors, as one vector of uint32s.

A random op's seed and offset come first. Then each traced attribute has two words, and the true size of each
padded input has one.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dlop._core.errors import ArgumentError
from dlop._core.random import Key, checked_key

KEY_LENGTH = 4
# How bridges/xla/site.h calls each type of traced number.
_CODES = {"float32": "f", "float64": "d", "int32": "i", "int64": "l"}


def of_key(key: Any) -> jax.Array:
    if isinstance(key, Key):
        seed, offset, first = checked_key(key)
        if first:
            raise ArgumentError(f"must have first=0, since the sharding decides that; got {first}")
        return jnp.asarray(np.array([seed, offset], np.uint64).view(np.uint32))
    if not isinstance(key, jax.Array | np.ndarray):
        raise ArgumentError(f"must be a JAX key, such as jax.random.key(0); got {key!r}")
    return jnp.pad(jax.random.bits(key, (2,), jnp.uint32), (0, 2))


def of_number(subject: str, kind: str, value: jax.Array) -> tuple[str, jax.Array]:
    """The code of its type, and its words. `kind` is "int" or "float"."""
    allowed = (jnp.integer, jnp.floating) if kind == "float" else (jnp.integer,)
    if value.ndim or not any(jnp.issubdtype(value.dtype, each) for each in allowed):
        raise ArgumentError(f"must be one {kind}; got {value.dtype}{list(value.shape)}")
    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    dtype = np.dtype(f"{'f' if is_float else 'i'}{max(value.dtype.itemsize, 4)}")

    @jax.custom_jvp
    def words(value: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(value.astype(dtype), jnp.uint32).reshape(-1)
        return jnp.pad(bits, (0, 2 - bits.size))

    @words.defjvp
    def refuse(*_: Any) -> Any:
        raise ArgumentError(
            f"{subject} is an attribute, which gets no gradient; use jax.lax.stop_gradient, or make it "
            "an input"
        )

    # An unsigned number may not fit the signed type of its width, so its code says which it is.
    code = "u" if value.dtype == jnp.uint32 else _CODES[dtype.name]
    return code, words(value) if is_float else words.fun(value)


def with_sizes(words: jax.Array | None, sizes: Sequence[Any]) -> jax.Array | None:
    parts = [] if words is None else [words]
    return joined(parts + [jnp.asarray(size, jnp.uint32).reshape(1) for size in sizes])


def true_size(words: jax.Array | None, num_sizes: int, number: int) -> jax.Array:
    assert words is not None
    return words[number - 1 - num_sizes].astype(jnp.int32)


def joined(parts: Sequence[jax.Array]) -> jax.Array | None:
    return jnp.concatenate(parts) if len(parts) > 1 else parts[0] if parts else None
