"""A training step of a rational-quadratic spline coupling flow, against its inverse by hand."""

import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, logging
from timing import ROUNDS, compare, report

import jaxharvest as jh

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import distrax

SIZE, HIDDEN, LAYERS, BINS, EDGE, BATCH = 16, 128, 4, 8, 4.0, 512


def tables(raw):
    widths, heights, slopes = jnp.split(raw, [BINS, 2 * BINS])
    xs, ys = (
        2 * EDGE * jnp.pad(jnp.cumsum(0.01 + (1 - 0.01 * BINS) * jax.nn.softmax(own)), (1, 0))
        - EDGE
        for own in (widths, heights)
    )
    return xs, ys, jnp.pad(0.01 + jax.nn.softplus(slopes[2:]), 1, constant_values=1)


def counted(knots, x):
    return (x >= knots[1:-1]).sum()


def searched(knots, x):
    return jnp.clip(jnp.searchsorted(knots, x) - 1, 0, BINS - 1)


def spline(find, x, raw):
    xs, ys, slopes = tables(raw)
    k = find(xs, x)
    width, height = xs[k + 1] - xs[k], ys[k + 1] - ys[k]
    t, s = jnp.clip((x - xs[k]) / width, 0, 1), height / width
    bend = (slopes[k] + slopes[k + 1] - 2 * s) * t * (1 - t)
    y = ys[k] + height * (s * t**2 + slopes[k] * t * (1 - t)) / (s + bend)
    return jnp.where(jnp.abs(x) < EDGE, y, x)


def spline_by_hand(find, y, raw):
    xs, ys, slopes = tables(raw)
    k, inside = find(ys, y), jnp.abs(y) < EDGE
    width, height, left, right = xs[k + 1] - xs[k], ys[k + 1] - ys[k], slopes[k], slopes[k + 1]
    s, rise = height / width, jnp.clip((y - ys[k]) / height, 0, 1)
    bend = left + right - 2 * s
    b = left - rise * bend
    t = 2 * s * rise / (b + jnp.sqrt(b**2 + 4 * (s - b) * s * rise))
    slope = right * t**2 + 2 * s * t * (1 - t) + left * (1 - t) ** 2
    slope *= (s / (s + bend * t * (1 - t))) ** 2
    return jnp.where(inside, xs[k] + t * width, y), jnp.where(inside, -jnp.log(slope), 0)


def library(raw):
    return distrax.RationalQuadraticSpline(raw, -EDGE, EDGE)


# Each is a function of one number and its parameters, and its inverse with the log-determinant.
SPLINES = {
    **{
        name: (functools.partial(spline, find), functools.partial(spline_by_hand, find))
        for name, find in (("bins by a count", counted), ("bins by searchsorted", searched))
    },
    "distrax's spline": (
        lambda x, raw: library(raw).forward(x),
        lambda y, raw: library(raw).inverse_and_log_det(y),
    ),
}


def conditioner(a, layer):
    for w in layer[:-1]:
        a = jax.nn.gelu(a @ w)
    return (a @ layer[-1]).reshape(SIZE // 2, -1)


def parameters(rng):
    sizes = [SIZE // 2, HIDDEN, HIDDEN, SIZE // 2 * (3 * BINS + 1)]
    shapes = itertools.pairwise(sizes)
    return [jnp.asarray(rng.normal(size=(LAYERS, m, n)) / m**0.5) for m, n in shapes]


def steps(forward, backward):
    """Ours and the one by hand: the loss of `(params, ys)`, and its gradient."""

    def flow(x, params):
        def couple(x, layer):
            a, b = jnp.split(x, 2)
            return jnp.concatenate([jax.vmap(forward)(b, conditioner(a, layer)), a]), None

        return jax.lax.scan(couple, x, params)[0]

    def by_hand(y, params):
        def uncouple(y, layer):
            b, a = jnp.split(y, 2)
            b, ildj = jax.vmap(backward)(b, conditioner(a, layer))
            return jnp.concatenate([a, b]), ildj.sum()

        x, ildjs = jax.lax.scan(uncouple, y, params, reverse=True)
        return x, ildjs.sum()

    def step(inverse):
        def loss(params, ys):
            xs, ildj = jax.vmap(lambda y: inverse(y, params=params))(ys)
            return jnp.mean(jnp.square(xs).sum(-1) / 2 - ildj)

        return jax.jit(jax.value_and_grad(loss))

    return step(jh.inverse_and_ildj(flow)), step(by_hand)


def rows(rounds):
    rng = np.random.default_rng(0)
    params, ys = parameters(rng), jnp.asarray(1.5 * rng.normal(size=(BATCH, SIZE)))
    for name, pair in SPLINES.items():
        runs = (functools.partial(step, params, ys) for step in steps(*pair))
        yield compare(f"training step: {name}", *runs, rounds=rounds // 3 + 1, limit=1.5)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows(ROUNDS.value)))
