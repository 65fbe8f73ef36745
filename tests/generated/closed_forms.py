"""Splines, turns of a circle, Fourier filters and complex maps, with near misses of each.

Each takes a generator and an even size, and gives a step `f(x, p)` on all real numbers."""

import jax.numpy as jnp
import numpy as np
from jax import nn

BINS, EDGE = 4, 2.0

FINDERS = {
    "searchsorted": lambda knots, x: jnp.clip(jnp.searchsorted(knots, x) - 1, 0, BINS - 1),
    "count": lambda knots, x: (x[..., None] >= knots[1:-1]).sum(-1),
    "argmax": lambda knots, x: jnp.maximum(jnp.argmax(x[..., None] < knots, -1) - 1, 0),
    "digitize": lambda knots, x: jnp.digitize(x, knots[1:-1]),
}
TAKERS = {
    "index": lambda table, k: table[k],
    "take_along_axis": lambda table, k: jnp.take_along_axis(
        jnp.broadcast_to(table, (*k.shape, len(table))), k[..., None], -1
    )[..., 0],
    "one-hot": lambda table, k: nn.one_hot(k, len(table), dtype=table.dtype) @ table,
}


def knots(raw):
    shares = 0.1 + (1 - 0.1 * BINS) * nn.softmax(raw)
    return 2 * EDGE * jnp.pad(jnp.cumsum(shares), (1, 0)) - EDGE


def tables(p):
    slopes = jnp.pad(jnp.exp(jnp.sin(p[1:BINS])), 1, constant_values=1)
    return knots(p[:BINS]), knots(p[-BINS:]), slopes


def rational(t, height, width, left, right):
    s = height / width
    return height * (s * t**2 + left * t * (1 - t)) / (s + (left + right - 2 * s) * t * (1 - t))


def spline(x, xs, ys, slopes, find=FINDERS["count"], take=TAKERS["index"]):
    k = find(xs, x)
    (x0, x1), (y0, y1), ends = ([take(own, k), take(own, k + 1)] for own in (xs, ys, slopes))
    t = jnp.clip((x - x0) / (x1 - x0), 0, 1)
    return jnp.where(jnp.abs(x) < EDGE, y0 + rational(t, y1 - y0, x1 - x0, *ends), x)


def linear(x, xs, ys):
    return jnp.where(jnp.abs(x) < EDGE, jnp.interp(x, xs, ys), x)


def swapped(table):
    return table[np.array([0, 2, 1, 3, 4])]


def _spline(rng, n):
    find, take = (list(own.values())[rng.integers(len(own))] for own in (FINDERS, TAKERS))
    return lambda x, p: spline(x, *tables(p), find, take)


def _as_complex(f):
    def step(x, p):
        z = f(x[::2] + 1j * x[1::2], p[: len(x) // 2] + 1j * p[-len(x) // 2 :])
        return jnp.stack([z.real, z.imag], 1).ravel()

    return lambda rng, n: step


def _filter(gains):
    return lambda rng, n: lambda x, p: jnp.fft.irfft(jnp.fft.rfft(x) * gains(p[: n // 2 + 1]))


def _turn(width):
    return lambda rng, n: lambda x, p: (width / np.pi * jnp.arctan(x) + p[:n]) % 4 - 2


PROVED = {
    "turn": _turn(4),
    "filter": _filter(lambda p: jnp.exp((1 + 2j) * jnp.sin(p) / 4)),
    "complex scale": _as_complex(lambda z, c: z.conj() * jnp.exp(c / 4)),
    "fourier": _as_complex(lambda z, c: jnp.fft.fft(z + c, norm="ortho")),
    "any spline": _spline,
    "linear spline": lambda rng, n: lambda x, p: linear(x, *tables(p)[:2]),
}
ASSUMED = {}


def _disordered(i):
    def f(x, p):
        own = list(tables(p))
        own[i] = swapped(own[i]) if i < 2 else own[i].at[2].set(-1)
        return spline(x, *own)

    return lambda rng, n: f


LOSSY = {
    "more than a turn": _turn(4.1),
    "filter with a zero": _filter(lambda p: (p - p[0]) * (1 + 1j)),
    "complex square": _as_complex(lambda z, c: z**2),
    "complex exp": _as_complex(lambda z, c: jnp.exp(z)),
    "inputs out of order": _disordered(0),
    "outputs out of order": _disordered(1),
    "negative slope": _disordered(2),
    "table out of order": lambda rng, n: (
        lambda x, p: linear(x, tables(p)[0], swapped(tables(p)[1]))
    ),
}
