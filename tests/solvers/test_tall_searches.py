"""Derivatives of a custom inverse that decides, where the function has no square Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jax import lax

import jaxharvest as jh

pytestmark = pytest.mark.slow

X = jnp.array([0.3, -0.7, 1.1])


def simplex(x):
    return jax.nn.softmax(jnp.append(x, 0))


def logits(y):
    return jnp.log(y[:-1] / y[-1])


def moved(y):
    """Zero, with the derivatives of `y`."""
    return y - lax.stop_gradient(y)


def bisect(y):
    def halve(step, x):
        return x - jnp.sign(jnp.exp(x) - y[:-1] / y[-1]) * 2.0**-step

    return lax.fori_loop(0, 24, halve, jnp.zeros(3))


def sideways(y):
    """Its written derivative is wrong in all directions but that of a fixed probe."""
    probe = np.float32(np.random.default_rng(0).uniform(1, 2, 3))
    return logits(y) + moved(logits(y)).sum() * jnp.array([probe[1], -probe[0], 0])


INVERSES = {
    "clipped": lambda y: logits(jnp.clip(y, 1e-9, 1)),
    "slightly off": lambda y: logits(y) + moved(logits(y)) / 1000,
    "sideways": sideways,
    "wrong curvature": lambda y: logits(y) + moved(logits(y)) ** 2,
    "one element is flat": lambda y: logits(y).at[1].set(lax.stop_gradient(logits(y))[1]),
    "wild": lambda y: logits(y) + 1e30 * moved(logits(y)),
    "bisection": bisect,
}


def inverse(f_inv, f_ildj=None):
    f = jh.custom_inverse(simplex)
    f.def_inverse_unary(f_inv, f_ildj)
    return jh.inverse_and_ildj(f, X) if f_ildj else jh.inverse(f, X)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", INVERSES)
def test_a_round_trip_has_the_derivatives_of_the_identity(name):
    def both(x):
        there_and_back = jax.jacrev(lambda x: inverse(INVERSES[name])(simplex(x)))
        return jax.jvp(there_and_back, (x,), (x,))

    slopes, curvature = jax.jit(both)(X)
    np.testing.assert_allclose(slopes, np.eye(3), atol=2e-5)
    np.testing.assert_allclose(curvature, 0, atol=1e-4)


def test_off_the_range_a_right_formula_keeps_its_own_derivatives():
    ours, exact = (
        jax.jit(jax.hessian(g))(simplex(X)) for g in (inverse(INVERSES["clipped"]), logits)
    )
    same(ours, exact, 1e-4)


def test_integers_beside_the_floats():
    f = jh.custom_inverse(lambda pair: (jnp.sinh(pair[0]) * pair[1], pair[1] + 1))
    f.def_inverse_unary(lambda y: (jnp.arcsinh(y[0] / (y[1] - 1)) + moved(y[0]) / 1000, y[1] - 1))
    ours = jax.jacrev(lambda y: jh.inverse(f, (X, 2))((y, 3))[0])
    same(jax.jit(ours)(X), jax.jacrev(lambda y: jnp.arcsinh(y / 2))(X), 1e-5)


def test_a_log_det_that_decides_has_nothing_to_go_by():
    def slopes(size_of):
        g = inverse(logits, lambda y: -jnp.log(size_of(y)).sum())
        return jax.jit(jax.grad(lambda y: g(y)[1]))(simplex(X))

    same(slopes(jnp.abs), -1 / simplex(X), 1e-5)
    with refused("Cannot differentiate", "not square", "custom_jvp"):
        slopes(lambda y: jnp.round(y, 3))


def test_fewer_outputs_than_inputs():
    f = jh.custom_inverse(logits)
    f.def_inverse_unary(lambda y: simplex(jnp.clip(y, -9, 9)))
    same(jh.inverse(f, simplex(X))(X), simplex(X))
    with refused("Cannot differentiate", "fewer outputs", "custom_jvp"):
        jax.jacrev(jh.inverse(f, simplex(X)))(X)
