"""One model of three layers, written in three ways, for the tests of sweeps."""

import jax
import jax.numpy as jnp
from helpers import append, normal
from jax import lax

WS, X, OTHER = normal(3, 4, 4) / 2, normal(2, 4, seed=1), normal(3, 2, 4, seed=2)


def scanned(ws, x):
    return jnp.sin(lax.scan(lambda h, w: (append(jnp.tanh(h @ w)), None), x, ws)[0]).sum()


def unrolled(ws, x):
    for w in ws:
        x = append(jnp.tanh(x @ w))
    return jnp.sin(x).sum()


def with_scopes(ws, x):
    for i, w in enumerate(ws):
        with jax.named_scope(f"layer{i}"):
            x = jnp.tanh(x @ w)
    return jnp.sin(x).sum()
