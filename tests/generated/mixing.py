"""Steps that mix their elements nonlinearly: through one shared number, or in any way at all.

Those of `ASSUMED` need `assume="bijective"`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn


def _planar(activation, product):
    """A planar flow whose `w @ u` is `product(p)`."""

    def make(rng, n):
        first, second = rng.normal(size=(2, n))

        def f(x, p):
            w, u = (first + jnp.sin(p[:n]) / 4) / n**0.5, second / 2
            u = u + (product(p) - w @ u) * w / (w @ w)
            return x + u * activation(w @ x + p[1])

        return f

    return make


def _sylvester(rng, n):
    q = np.linalg.qr(rng.normal(size=(n, n)))[0][:, :2]
    outer, inner = np.array([[1.5, rng.normal()], [0, -0.6]]), np.array([[1, 0.5], [0, 1]])
    return lambda x, p: x + q @ outer @ jnp.tanh(inner @ q.T @ x + p[:2])


def _convex(rng, n):
    w = rng.normal(size=(n, n)) / n**0.5
    return jax.grad(lambda x, p: nn.softplus(w @ x + p[:n]).sum() + x @ x / 3)


def _radial(rng, n):
    return lambda x, p: x + (x - p[:n]) * jnp.sin(p[0]) / (1.5 + jnp.linalg.norm(x - p[:n]))


def _simplex(x, p):
    return jnp.log(nn.softmax(jnp.append(x / 4, p[0]))[:-1]) + 2


PROVED = {
    "planar": _planar(jnp.tanh, lambda p: nn.softplus(p[0]) - 0.9),
    "leaky planar": _planar(nn.leaky_relu, lambda p: jnp.sin(p[0]) / 2),
    "simplex": lambda rng, n: _simplex,
    "ball": lambda rng, n: lambda x, p: 5 * x / jnp.sqrt(20 + p[0] ** 2 + x @ x),
}
ASSUMED = {"sylvester": _sylvester, "convex": _convex, "radial": _radial}
LOSSY = {
    "folded planar": _planar(jnp.tanh, lambda p: -1.01 - p[0] ** 2),
    "folded leaky planar": _planar(nn.leaky_relu, lambda p: -1.5 + jnp.sin(p[0]) / 4),
    "sphere": lambda rng, n: lambda x, p: x / jnp.sqrt(x @ x),
    "whole simplex": lambda rng, n: lambda x, p: jnp.exp(x) / jnp.exp(x).sum(),
}
