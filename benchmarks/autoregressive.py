"""Training steps of autoregressive flows, against the same with a density written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, logging
from jax import lax, nn
from timing import ROUNDS, compare, report

import jaxharvest as jh


def weights(seed, **shapes):
    rng = np.random.default_rng(seed)
    return {
        name: jnp.float32(rng.normal(size=shape) / (2 * shape[-2] ** 0.5))
        for name, shape in shapes.items()
    }


def training_step(to_noise):
    """The loss and its gradient, for a function from `(params, batch)` to noise and log-dets."""

    def loss(params, batch):
        z, log_det = to_noise(params, batch)
        return (jnp.square(z).sum() / 2 - log_det.sum()) / z.size

    return jax.jit(jax.value_and_grad(loss))


# TarFlow: blocks of causal attention, with the order of the tokens flipped between them.


def normalised(h):
    return (h - h.mean(-1, keepdims=True)) * lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)


def transformer(p, x, heads=4):
    """The shift and the log-scale of each token, from the tokens before it."""
    h = x @ p["embed"] + p["places"]
    for i in range(len(p["qkv"])):
        q, k, v = ((normalised(h) @ w).reshape(len(x), heads, -1) for w in p["qkv"][i])
        h += nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape) @ p["mix"][i]
        h += nn.gelu(normalised(h) @ p["up"][i]) @ p["down"][i]
    return jnp.split(jnp.pad(h[:-1] @ p["out"], ((1, 0), (0, 0))), 2, -1)


def tarflow(x, blocks):
    for p in blocks:
        shift, log_scale = transformer(p, x)
        x = ((x - shift) * jnp.exp(-log_scale))[::-1]
    return x


def tarflow_by_hand(blocks, x):
    log_det = 0
    for p in blocks:
        shift, log_scale = transformer(p, x)
        x, log_det = ((x - shift) * jnp.exp(-log_scale))[::-1], log_det - log_scale.sum()
    return x, log_det


def tarflow_case(tokens=64, width=64, channels=12, layers=2, batch=16):
    shapes = dict(
        embed=(channels, width),
        places=(tokens, width),
        qkv=(layers, 3, width, width),
        mix=(layers, width, width),
        up=(layers, width, 4 * width),
        down=(layers, 4 * width, width),
        out=(width, 2 * channels),
    )
    return (
        lambda blocks, x: jh.call_and_ldj(tarflow, event_ndims=2)(x, blocks=blocks),
        jax.vmap(tarflow_by_hand, (None, 0)),
        tuple(weights(seed, **shapes) for seed in range(2)),
        jax.random.normal(jax.random.key(0), (batch, tokens, channels)),
    )


# A masked autoregressive flow, written in the direction in which it samples.


def made(p, x):
    inputs, hidden = np.arange(len(x)), np.arange(len(p["middle"])) % (len(x) - 1)
    h = jnp.tanh(x @ (p["first"] * (inputs[:, None] <= hidden)))
    h = jnp.tanh(h @ (p["middle"] * (hidden[:, None] <= hidden)))
    return jnp.split(h @ (p["last"] * (hidden[:, None] < np.tile(inputs, 2))), 2)


def by_elements(z, p):
    def fill(i, x):
        shift, log_scale = made(p, x)
        return x.at[i].set(shift[i] + jnp.exp(log_scale[i]) * z[i])

    return lax.fori_loop(0, len(z), fill, jnp.zeros_like(z))


def sweep(x, z, p):
    shift, log_scale = made(p, x)
    return shift + jnp.exp(log_scale) * z


def by_sweeps(z, p):
    return lax.fori_loop(0, len(z), lambda _, x: sweep(x, z, p), jnp.zeros_like(z))


def by_python_sweeps(z, p):
    return functools.reduce(lambda x, _: sweep(x, z, p), range(len(z)), jnp.zeros_like(z))


def maf_by_hand(p, x):
    shift, log_scale = made(p, x)
    return (x - shift) * jnp.exp(-log_scale), -log_scale.sum()


def maf_case(sampler, size=32, width=128, batch=512):
    return (
        lambda p, x: jh.inverse_and_ildj(sampler, event_ndims=1)(x, p=p),
        jax.vmap(maf_by_hand, (None, 0)),
        weights(0, first=(size, width), middle=(width, width), last=(width, 2 * size)),
        jax.random.normal(jax.random.key(0), (batch, size)),
    )


# Each makes our density, the one by hand, their parameters and a batch. Then comes its limit.
CASES = {
    "TarFlow, by call_and_ldj": (tarflow_case, 1.2),
    "MAF, an element at a time": (functools.partial(maf_case, by_elements), 1.5),
    "MAF, 32 sweeps": (functools.partial(maf_case, by_sweeps), 2),
    "MAF, 32 sweeps in a Python loop": (functools.partial(maf_case, by_python_sweeps), 2),
}


def rows(rounds):
    for name, (case, limit) in CASES.items():
        *densities, params, batch = case()
        steps = (functools.partial(training_step(f), params, batch) for f in densities)
        yield compare(f"train: {name}", *steps, rounds=rounds, limit=limit)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows(ROUNDS.value)))
