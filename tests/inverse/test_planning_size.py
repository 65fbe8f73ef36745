"""Planning a large array takes a few bytes for each number, and gives the plan of a small one."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import same
from jacobians import check, points, table

import jaxharvest as jh


def couplings(layer):
    return lambda x: layer(layer(layer(layer(x))))


def halves(x):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([b * jnp.exp(jnp.tanh(a)), a], -1)


def flipped(x):
    a, b = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return jnp.concatenate([a, b + jnp.sin(a)], -1)[..., ::-1]


def strided(x):
    a, b = x[..., ::2], x[..., 1::2]
    return jnp.stack([b + jnp.sin(a), a], -1).reshape(x.shape)


def scattered(x):
    return np.random.default_rng(0).random(x.shape, np.float32) < 0.5


def masked(x, mask):
    for keep in (mask, 1 - mask) * 2:
        h = jnp.roll(x * keep, 1)
        x = keep * x + (1 - keep) * (x * jnp.exp(jnp.tanh(h)) + h)
    return x


def selected(x, mask):
    for keep in (mask > 0, mask == 0) * 2:
        h = jnp.roll(jnp.where(keep, x, 0), 1)
        x = jnp.where(keep, x, x * jnp.exp(jnp.tanh(h)) + h)
    return x


def peak(f, shape):
    tracemalloc.start()
    try:
        jax.eval_shape(jh.inverse_and_ildj(f), jax.ShapeDtypeStruct(shape, np.float32))
        return tracemalloc.get_traced_memory()[1] / np.prod(shape)
    finally:
        tracemalloc.stop()


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("layer", "shape", "limit"),
    [
        (halves, (2**20,), 12),
        (halves, (2**15, 32), 2),
        (flipped, (2**20,), 12),
        (strided, (2**20,), 24),
    ],
)
def test_bytes_for_each_number(layer, shape, limit):
    assert peak(couplings(layer), shape) < limit


@pytest.mark.sample(1)
@pytest.mark.parametrize("flow", [masked, selected])
def test_bytes_for_each_number_with_masks_as_large_as_the_array(flow):
    mask = jnp.float32(scattered(np.empty(2**19)))
    assert peak(lambda x: flow(x, mask), mask.shape) < 32


@pytest.mark.slow
@pytest.mark.parametrize("flow", [masked, selected])
def test_a_large_masked_array_inverts(flow):
    x = jnp.float32(points(2**17 + 2))
    f = functools.partial(flow, mask=jnp.float32(scattered(x)))
    same(jax.jit(lambda x: jh.inverse(f)(f(x)))(x), x, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [halves, flipped, strided])
def test_a_large_array_inverts(layer):
    f, x = couplings(layer), jnp.float32(points(2**17 + 2))
    same(jax.jit(lambda x: jh.inverse(f)(f(x)))(x), x, 1e-4)


def mixed(x):
    return x.at[1::2].add(jnp.sin(x[::2]))


WINDOWS = {
    "a stride of a flip": lambda x: mixed(x[::-1])[::-1],
    "a flip of a stride": lambda x: (x[::2][::-1], x[1::2] * jnp.exp(x[::2])),
    "strides of strides": lambda x: (x[::2][::2], x[::2][1::2] + x[0], x[1::2] + x[2]),
    "three parts": lambda x: jnp.concatenate(jnp.split(mixed(x), [1, 6])[::-1]),
    "two axes": lambda x: jnp.concatenate(
        [(m := x.reshape(2, 4))[::-1, :3], m[:, 3:] + m[0, 0]], 1
    ),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize(**table(WINDOWS))
def test_boxes_of_boxes(case):
    check(case, points(8))
