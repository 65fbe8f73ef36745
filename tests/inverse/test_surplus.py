"""More outputs than inputs, where some of them say nothing about the input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import same
from jacobians import points

import jaxharvest as jh

X = np.float32(points(2))


def on_a_sphere(x, tail):
    v = jnp.append(x, tail)
    return v / jnp.linalg.norm(v)


def over_a_sum(x, tail):
    v = jnp.append(jnp.exp(x), tail)
    return v * (1 / v.sum())


WAYS = {
    "sphere": on_a_sphere,
    "sum": over_a_sum,
    "rsqrt": lambda x, tail: (v := jnp.append(tail, x)) * jax.lax.rsqrt(v @ v),
    "outer product": lambda x, tail: (x[:, None] * tail).ravel(),
    "quotients": lambda x, tail: (tail / x[:, None]).ravel(),
}
TAILS = np.float32([[1, 0, 0], [0, 2, 0], [0, 0, 1], [1, 0, 1]])


@pytest.mark.sample(1)
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "name", ["sphere", *(pytest.param(name, marks=pytest.mark.slow) for name in list(WAYS)[1:])]
)
@pytest.mark.slow
def test_a_zero_among_the_known_elements(name, traced):
    case = WAYS[name]
    inverse = jax.jit(jh.inverse(case, X))
    for tail in TAILS if traced else TAILS[:2]:
        if not traced:
            inverse = jax.jit(lambda y, tail, own=tail: jh.inverse(case, X)(y, tail=own))
        y = case(X, tail)
        same(inverse(y, tail=tail), X, 1e-5)
        assert np.isnan(inverse(jnp.where(y == 0, 0.01, y), tail=tail)).all()


def test_traced_zeros_alone_determine_nothing():
    assert np.isnan(jax.jit(jh.inverse(WAYS["outer product"], X))(jnp.zeros(4), tail=0 * X)).all()


@pytest.mark.slow
def test_the_round_trip_has_the_derivative_of_the_identity():
    def there_and_back(x, tail):
        return jh.inverse(on_a_sphere, X)(on_a_sphere(x, tail), tail=tail)

    by_x, by_tail = jax.jit(jax.jacrev(there_and_back, (0, 1)))(X, TAILS[-1])
    same((by_x, by_tail), (np.eye(2), np.zeros((2, 3))), 1e-5)


@pytest.mark.sample(1)
@pytest.mark.parametrize("order", [1, -1])
def test_an_output_that_saturates_or_is_singular_is_only_checked(order):
    def g(x, w):
        parts = [lambda: 2 * x, lambda: jnp.tanh(w @ x)]
        return jnp.concatenate([part() for part in parts[::order]])

    inverse = jax.jit(jh.inverse(g, X))
    for w in (100 * jnp.eye(2), jnp.ones((2, 2))):
        same(inverse(g(X, w), w=w), X)
        assert np.isnan(inverse(g(X, w) + 0.01, w=w)).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("size", [3, 6])
def test_the_correlation_factor_of_tensorflow_probability(size):
    from tensorflow_probability.substrates.jax import bijectors

    forward, x = bijectors.CorrelationCholesky().forward, np.float32(points(size))
    same(jax.jit(jh.inverse(forward, x))(forward(x)), x, 1e-5)
