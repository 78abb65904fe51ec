"""Prints the losses of one model with an RMSNorm written in JAX, and with that of the installed project."""

import json

import jax
import jax.numpy as jnp
from rms_norm import lib

import dlop


def reference(x, weight, eps):
    return x * weight * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)


def train(norm):
    def loss(params, x):
        first, weight, last = params
        return jnp.mean((jax.nn.gelu(norm(x @ first, weight, eps=0.01)) @ last - jnp.sin(x).sum(-1)) ** 2)

    @jax.jit
    def step(params, batches):
        losses, grads = jax.vmap(jax.value_and_grad(loss), in_axes=(None, 0))(params, batches)
        return losses.mean(), jax.tree.map(lambda p, grad: p - 0.05 * grad.mean(0), params, grads)

    batches = jax.random.normal(jax.random.key(0), (4, 16, 8))
    params = jax.random.normal(jax.random.key(1), (8, 32)), jnp.ones(32), jnp.zeros(32)
    for _ in range(30):
        value, params = step(params, batches)
        yield value.item()


losses = {"reference": [*train(reference)], "plugin": [*train(dlop.jax.register(lib).rms_norm)]}
print(json.dumps(losses))
