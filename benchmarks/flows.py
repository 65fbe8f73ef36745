"""Inverses of coupling flows against those that distrax has by hand, and the cost of planning."""

import functools
import gc
import re

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from absl import app, logging
from timing import ROUNDS, Row, compare, report

import jaxharvest as jh

LAYERS, BATCH, SIZE = 4, 2048, 32


def init(layers, size, hidden):
    rng = np.random.default_rng(0)
    shapes = (size, hidden), (hidden, hidden), (hidden, 2 * size)
    return [
        [jnp.float32(rng.normal(size=shape) / shape[0] ** 0.5 / 2) for shape in shapes]
        for _ in range(layers)
    ]


def conditioner(weights, x):
    first, second, last = weights
    shift, log_scale = jnp.split(jax.nn.relu(jax.nn.relu(x @ first) @ second) @ last, 2, -1)
    return shift, jnp.tanh(log_scale)


def mask_of(layer, size):
    return np.arange(size) % 2 == layer % 2


# The forward functions, which are all that we are given.


def masked(x, params):
    for i, weights in enumerate(params):
        mask = mask_of(i, x.shape[-1])
        shift, log_scale = conditioner(weights, x * mask)
        x = jnp.where(mask, x, x * jnp.exp(log_scale) + shift)
    return x


def split(x, params):
    for i, weights in enumerate(params):
        order = -1 if i % 2 else 1
        a, b = jnp.split(x, 2, -1)[::order]
        shift, log_scale = conditioner(weights, a)
        x = jnp.concatenate([a, b * jnp.exp(log_scale) + shift][::order], -1)
    return x


def distrax_flow(f, params):
    def affine(values):
        return distrax.ScalarAffine(values[0], log_scale=values[1])

    def coupling(i, weights):
        net, size = functools.partial(conditioner, weights), len(weights[0])
        if f is masked:
            return distrax.MaskedCoupling(mask_of(i, size), net, affine)
        return distrax.SplitCoupling(size, 1, net, affine, swap=bool(i % 2))

    return distrax.Chain([coupling(i, weights) for i, weights in enumerate(params)][::-1])


def inverses(f):
    """Ours and theirs, as fresh functions of `(y, params)` that JAX has cached nothing for."""
    return (
        lambda y, params: jh.inverse_and_ildj(f, event_ndims=1)(y, params=params),
        lambda y, params: distrax_flow(f, params).inverse_and_log_det(y),
    )


def gradient(inverse):
    def loss(y, params):
        x, ildj = inverse(y, params)
        return jnp.mean(jnp.sum(x**2, -1) / 2 - ildj)

    return jax.grad(loss, 1)


def arguments(f, hidden, batch=BATCH):
    y = jax.random.normal(jax.random.key(0), (batch, SIZE))
    return y, init(LAYERS, SIZE if f is masked else SIZE // 2, hidden)


def matmuls(f, *args):
    return len(re.findall(r" dot\(", jax.jit(f).lower(*args).compile().as_text()))


def against_distrax(f, rounds):
    def run(case, pair, args):
        jitted = (functools.partial(jax.jit(g), *args) for g in pair)
        return compare(f"run: {f.__name__}, {case}", *jitted, rounds=rounds, limit=1.3)

    args = arguments(f, 128)
    yield run("inverse", inverses(f), args)
    yield run("inverse, narrow", inverses(f), arguments(f, 32))
    yield run("gradient", map(gradient, inverses(f)), args)
    ours, theirs = (matmuls(g, *args) for g in inverses(f))
    yield Row(f"matmuls: {f.__name__}", ours, theirs, ours / theirs, "", 1.0)
    builds = (lambda i=i: jax.jit(inverses(f)[i]).lower(*args).compile() for i in (0, 1))
    yield compare(f"trace and compile: {f.__name__}", *builds, rounds=rounds // 10 + 1, limit=2)


def image_coupling(x, kernel):
    """A checkerboard coupling with a convolution for its conditioner."""
    mask = np.indices(x.shape[:2]).sum(0)[..., None] % 2
    numbers = ("NHWC", "HWIO", "NHWC")
    out = jax.lax.conv_general_dilated(
        (x * mask)[None], kernel, (1, 1), "SAME", None, None, numbers
    )
    shift, log_scale = jnp.split(out[0], 2, -1)
    return mask * x + (1 - mask) * (x * jnp.exp(jnp.tanh(log_scale)) + shift)


def planning(rounds):
    """Here the baseline is our own time for a tenth of the size."""

    def traced(f, y, collect=True, **kwargs):
        def run():
            (gc.enable if collect else gc.disable)()
            jax.make_jaxpr(lambda y, kwargs: jh.inverse_and_ildj(f)(y, **kwargs))(y, kwargs)
            gc.enable()

        return run

    # Python's full collections begin only once a program is large, and so bend the line once.
    for collect, note, limit in ((False, ", no garbage collection", 13), (True, "", None)):
        deep = (traced(masked, jnp.ones(SIZE), collect, params=init(n, SIZE, 8)) for n in (500, 50))
        yield compare(f"plan: 500 layers against 50{note}", *deep, rounds=rounds, limit=limit)
    kernel = jnp.ones((3, 3, 3, 6))
    wide = (traced(image_coupling, jnp.ones((n, 64, 3)), kernel=kernel) for n in (640, 64))
    yield compare("plan: a 640x64x3 image against 64x64x3", *wide, rounds=rounds, limit=13)


def rows(rounds):
    for f in (masked, split):
        yield from against_distrax(f, rounds)
    yield from planning(rounds // 50 + 1)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows(ROUNDS.value)))
