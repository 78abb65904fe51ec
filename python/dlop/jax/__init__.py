"""Plugin ops as JAX functions, which work under `jit`, `grad`, `vmap` and sharding."""

from dlop.jax._function import register

__all__ = ["register"]
