"""Piecewise functions that also branch on predicates that are known."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jacobians import check, points
from jax import lax

import jaxharvest as jh

X = np.float32(points(6, low=-2, high=2))
EVEN = np.arange(6) % 2 == 0


def agrees(f, x, found, ildj, **kwargs):
    slopes = jnp.diag(jax.jacfwd(lambda x: f(x, **kwargs))(x))
    same((found, ildj), (x, -jnp.log(jnp.abs(slopes)).sum()), 2e-5)


def yeo_johnson(x, p):
    up, down = jnp.maximum(x, 0), jnp.maximum(-x, 0)
    above = jnp.where(p == 0, jnp.log1p(up), ((1 + up) ** p - 1) / p)
    below = jnp.where(p == 2, -jnp.log1p(down), -((1 + down) ** (2 - p) - 1) / (2 - p))
    return jnp.where(x >= 0, above, below)


CONSTANT = {
    "false": lambda x: jnp.where(x >= 0, jnp.where(False, 3 * x, 2 * x), x),
    "true": lambda x: jnp.where(x >= 0, jnp.where(True, 3 * x, jnp.sin(x.sum())), x),
    "for each element": lambda x: jnp.where(x >= 0, jnp.where(EVEN, 3 * x, jnp.expm1(x)), x),
    "in the comparison": lambda x: jnp.maximum(jnp.where(False, x**2, x / 2), x),
    "power of 0": lambda x: yeo_johnson(x, np.float64(0)),
    "power of 2": lambda x: yeo_johnson(x, np.float64(2)),
    "several powers": lambda x: yeo_johnson(x, np.array([0, 0, 2, 2, 0.5, 1.5])),
}


def quick(cases, count):
    return [
        pytest.param(name, marks=[pytest.mark.slow] * (i >= count)) for i, name in enumerate(cases)
    ]


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("name", quick(CONSTANT, 3))
def test_constant_flags(name):
    check(CONSTANT[name], np.float64(X))


def test_a_constant_flag_on_a_python_scalar():
    assert jh.inverse(CONSTANT["false"])(2.0) == 1


TRACED = {
    "one on each side": lambda x, p, q: jnp.where(
        x >= 0, jnp.where(p, x, 2 * x), jnp.where(q, x, 2 * x)
    ),
    "one side only": lambda x, p, q: jnp.where(x >= 0, jnp.where(p, jnp.expm1(x), 2 * x), x),
    "nested": lambda x, p, q: jnp.where(x >= 0, jnp.where(p, jnp.where(q, x, x**2), 3 * x), x),
    "no comparison": lambda x, p, q: jnp.where(p, jnp.where(q, jnp.exp(x), x), jnp.sinh(x)),
    "with the comparison": lambda x, p, q: jnp.where((x > 0) & p, jnp.where(q, 2 * x, x**3), x),
    "an index": lambda x, p, q: jnp.where(
        x > 0, lax.select_n(1 * p + q, x, jnp.tanh(x), 2 * x), jnp.where(q, x, 3 * x)
    ),
    "smooth": lambda x, p, q: jnp.where(p, x, 2 * x) + jnp.where(q, jnp.exp(x), x**3),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", quick(TRACED, 3))
@pytest.mark.slow
def test_traced_flags(name):
    case = TRACED[name]
    inverse = jax.jit(jh.inverse_and_ildj(case))
    for p, q in itertools.product([False, True], repeat=2):
        flags = dict(p=jnp.array(p), q=jnp.array(q))
        agrees(case, X, *inverse(case(X, **flags), **flags), **flags)


@pytest.mark.slow
def test_traced_flags_for_each_element():
    check(TRACED["nested"], np.float64(X), kwargs=dict(p=EVEN, q=np.arange(6) < 3))


@pytest.mark.slow
def test_a_power_transform_with_a_traced_power():
    inverse = jax.jit(jh.inverse_and_ildj(yeo_johnson))
    for p in np.float32([0, 0.5, 1, 2]):
        agrees(yeo_johnson, X, *inverse(yeo_johnson(X, p), p=p), p=p)


def test_a_flag_that_makes_a_piece_flat():
    def f(x, leaks):
        return jnp.where(x > 0, x, jnp.where(leaks, x / 2, 0))

    inverse, y = jax.jit(jh.inverse(f, event_ndims=0)), np.float32([-1, 0, 1])
    same(inverse(y, leaks=True), [-2, 0, 1])
    same(inverse(y, leaks=False), [np.nan, np.nan, 1])


def test_a_refusal_blames_the_choice_that_fails():
    with refused("one of its pieces cannot be inverted", "`sin`"):
        jax.jit(jh.inverse(lambda x, p: jnp.where(x > 0, jnp.where(p, x, jnp.sin(x)), x)))(
            X, p=True
        )
