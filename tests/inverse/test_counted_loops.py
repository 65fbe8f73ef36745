"""`while` loops whose number of steps is traced, and known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jax import lax

import jaxharvest as jh

X = jnp.array([0.3, -0.8, 1.1, 0.4])


def leapfrog(x, n, size=0.1):
    def step(_, state):
        q, p = state
        p = p - size / 2 * jnp.sin(q)
        q = q + size * p
        return q, p - size / 2 * jnp.sin(q)

    return jnp.concatenate(lax.fori_loop(0, n, step, tuple(jnp.split(x, 2))))


def indexed(x, n):
    return lax.fori_loop(1, n + 1, lambda i, x: jnp.sinh(x / (i + 1)) * 2 + X[i % 4], x)


def timed(x, n):
    def step(state):
        t, key, x = state
        key, drawn = jax.random.split(key)
        return t + 0.1, key, jnp.where(t > 0.2, 1.5, -0.7) * x + jax.random.normal(drawn)

    return lax.while_loop(lambda s: s[0] < n / 10, step, (0.0, jax.random.key(0), x))[2]


def downwards(x, n):
    step = lambda s: (s[0] + -2, jnp.roll(s[1], 1) * (1 + s[0] / 9))  # noqa: E731
    left, y = lax.while_loop(lambda s: s[0] > 0, step, (n, x))
    return y + left


def counted_by_a_part(x, n):
    count = n + (x[0] > 0)
    return jnp.append(x[0], lax.fori_loop(0, count, lambda _, h: h * 1.3 + x[0], x[1:]))


def nested(x, n):
    return lax.scan(lambda x, k: (indexed(x, n + k), None), x, jnp.arange(2))[0]


LOOPS = [leapfrog, indexed, timed, downwards, counted_by_a_part, nested]


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("f", LOOPS)
def test_against_the_jacobian(f):
    def both(n):
        y, ldj = jh.call_and_ldj(f)(X, n=n)
        expected = jnp.linalg.slogdet(jax.jacfwd(f)(X, n))[1]
        return (y, ldj, *jh.inverse_and_ildj(f)(f(X, n), n=n)), (f(X, n), expected, X, -expected)

    same(*jax.jit(jax.vmap(both))(jnp.array([0, 1, 5])), 1e-4)


@pytest.mark.slow
def test_forward_derivatives_and_terms():
    n, inverse = jnp.array(3), jh.inverse(leapfrog)
    slopes = jax.jacfwd(lambda y: inverse(y, n=n))(leapfrog(X, n))
    same(slopes, np.linalg.inv(jax.jacfwd(leapfrog)(X, n)), 1e-5)
    terms = jax.jit(jh.ildj(indexed, reduce_ildj=False))(indexed(X, n), n=n)
    same(terms, -np.log(jax.jacfwd(indexed)(X, n).diagonal()), 1e-4)


def test_a_step_that_loses_its_input_is_invalid():
    f = lambda x, n: lax.fori_loop(0, n, lambda i, x: x * (i - 2.0), x)  # noqa: E731
    found = jax.vmap(lambda n: jh.inverse(f)(4.0, n=n))(jnp.array([2, 3]))
    np.testing.assert_array_equal(found, [2, np.nan])


def test_sows_are_reaped_in_order():
    def f(x, n):
        return lax.fori_loop(0, n, lambda _, x: 2 * jh.sow(x, "h", mode="append"), x)

    reap = jh.reap(functools.partial(jh.inverse(f), n=jnp.array(3)), capacity=3)
    same(reap(8.0)["h"].values, [1, 2, 4])


def test_refusals():
    with refused("`while`", "number of steps depends on the value"):
        jh.inverse(lambda x: lax.while_loop(lambda x: x < 9, lambda x: 2 * x, x))(16.0)
    with refused("`integer_pow`", "test_counted_loops.py"):
        jh.inverse(lambda x: lax.fori_loop(0, jnp.array(2) + 0 * X.argmax(), lambda _, x: x**2, x))(
            X
        )
    with refused("each lane its own number of steps", "around the inverse"):
        jh.inverse(lambda x: jax.vmap(indexed)(x, jnp.arange(4)))(X)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cond", "while"])
def test_a_mask_that_a_body_computes_stays_inside_it(kind):
    def f(x, n):
        def step(h):
            return jnp.where(jnp.arange(4) < n, 1.0, h)

        if kind == "cond":
            h = lax.cond(n > 0, step, step, x)
        else:
            h = lax.fori_loop(0, n, lambda _, h: step(h), x)
        return 2 * x + jnp.append(0, jnp.sin(h[:1] + jnp.zeros(3)))

    n = jnp.array(2)
    same(jax.jit(jh.inverse(f))(f(X, n), n=n), X, 1e-5)


@pytest.mark.unoptimised
def test_a_fill_with_a_traced_count_is_told_to_mask_its_writes():
    def counted(x, n, g=jnp.abs):
        return lax.fori_loop(1, n, lambda t, x: x.at[t].set(g(x[t - 1]) + 2 * x[t]), x)

    def masked(x, n):
        def step(t, x):
            return x.at[t].set(jnp.where(t < n, abs(x[t - 1]) + 2 * x[t], x[t]))

        return lax.fori_loop(1, len(x), step, x)

    y = jnp.float32([1, 5, 11, 4])
    with refused("could not prove", "jnp.where(t < n, new, x[t])"):
        jax.jit(jh.inverse(counted))(y, n=3)
    for f in (masked, functools.partial(counted, g=lambda x: x)):
        same(jax.jit(jh.inverse_and_ildj(f))(y, n=3), (np.float32([1, 2, 3, 4]), -np.log(4)))
