"""Remainders invert within one period, and "is not injective" is said only where it is true."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fails_at_run_time, refused, same
from jacobians import check, check_derivatives, each, points, table
from jax import lax

import jaxharvest as jh

PI, TURN = np.pi, 2 * np.pi
X, SHIFT = points(6, low=0, high=TURN), 9 * points(6, seed=1)
MASK = np.arange(6) % 2 == 0


def turn(x, s):
    return (x + s) % TURN


def coupling(x, s):
    a, b = jnp.split(x, 2)
    return jnp.concatenate([turn(b, s[:3] * jnp.sin(a)), a])


def masked(x, s, mask=MASK):
    return jnp.where(mask, x, turn(x, s * jnp.cos(jnp.where(mask, x, 0)).sum()))


ON_A_CIRCLE = {
    "shift": turn,
    "constant": lambda x, s: jnp.mod(x + 5.0, TURN),
    "reflection": lambda x, s: (s - x) % TURN,
    "centred": lambda x, s: (((x + PI) % TURN - PI) + s + PI) % TURN - PI,
    "in turns": lambda x, s: (x / TURN + s) % 1,
    "negative period": lambda x, s: (x + s) % -TURN,
    "traced period": lambda x, s: (x + s) % (7 + s[0] ** 2),
    "fmod": lambda x, s: jnp.fmod(x + s, TURN),
    "floor": lambda x, s: (x + s) - TURN * jnp.floor((x + s) / TURN),
    "arctan2": lambda x, s: jnp.arctan2(jnp.sin(x + s), jnp.cos(x + s)),
    "couplings": lambda x, s: coupling(coupling(coupling(x, s), s), s),
    "wrapped whole": lambda x, s: x.at[3:].add(s[:3] * jnp.sin(x[:3])) % TURN,
    "masks": lambda x, s: masked(masked(x, s), s, ~MASK),
    "masked shift": lambda x, s: (x + ~MASK * s * jnp.cos(MASK * x).sum()) % TURN,
    "traced mask": lambda x, s: masked(x, s, s > 0),
    "scan": lambda x, s: lax.scan(lambda x, s: (coupling(x, s), None), x, jnp.stack([s, -s]))[0],
}


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(**table(ON_A_CIRCLE))
def test_a_turn_inverts_on_one_period(case):
    check(case, X, kwargs=dict(s=SHIFT), domain=(0, TURN))


@pytest.mark.slow
def test_derivatives():
    check_derivatives(ON_A_CIRCLE["traced period"], X, dict(s=SHIFT), domain=(0, TURN))


@pytest.mark.slow
@pytest.mark.parametrize("low", [0, -PI])
def test_both_ends_of_the_period(low):
    def f(x, s):
        return (x + s - low) % TURN + low

    shifts = np.float32([0, 1e-7, -1e-7, TURN, PI, *30 * points(200)])
    inverse = jax.jit(jax.vmap(jh.inverse(f, domain=(low, low + TURN))))
    for x in np.float32([low, low + 1e-4, low + TURN - 1e-4, low + TURN]):
        found = inverse(jax.jit(f)(x, shifts), s=shifts)
        assert (np.abs((found - x + PI) % TURN - PI) < 2e-5).all()
        assert x > low + 6 or (np.abs(found - x) < 2e-5).all()


def test_values_that_are_not_reached_are_invalid():
    x, _ = each(lambda x: turn(x, 5.0), np.float32([0.5, 5.5, 3, -0.5, 6.5]), domain=(0, 2))
    same(x[:2], np.float32([0.5 + TURN - 5, 0.5]), 1e-5)
    assert np.isnan(x[2:]).all()


@pytest.mark.parametrize("domain", [None, (0, 6.3), (0, None)])
def test_more_than_a_period_is_refused(domain):
    with refused("`remainder`", __file__, "more than one period", "domain=(low, high)"):
        jh.inverse(turn, domain=domain)(X, s=SHIFT)


def test_a_stretched_or_traced_period_gives_no_number():
    with refused("is not injective"):
        jh.inverse(lambda x: (2 * x + 1) % TURN, domain=(0, TURN))(1.0)
    assert np.isnan(jax.jit(jh.inverse(lambda x, p: x % p, domain=(0, TURN)))(1.0, p=6.0))


def test_a_comparison_of_a_remainder_changes_twice():
    with refused("could not prove"):
        jh.inverse(lambda x: jnp.where(turn(x, 3.0) > 4, x - 2, x), domain=(0, TURN))(0.5)


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_integers(dtype):
    def layer(x, s):
        return jnp.stack([(x[1] + s * x[0]) % 7, x[0]])

    def f(x, s):
        return layer(layer(x, s), s)

    x, s = np.indices((7, 7), dtype).reshape(2, -1).T, dtype(5)
    y = jax.vmap(f, (0, None))(x, s)
    found, ildj = jax.jit(jh.inverse_and_ildj(f, domain=(0, 6), event_ndims=1))(y, s=s)
    assert found.dtype == dtype
    assert (found == x).all()
    assert not ildj.any()


@pytest.mark.slow
def test_integers_that_have_no_preimage_raise():
    def f(x, s):
        return (x + s) % 200

    inverse = jh.inverse(f, domain=(0, 199))
    assert inverse(3, s=-7) == 10
    for y, s in [(200, 1), (np.uint8(3), np.uint8(100))]:
        with pytest.raises(jh.HarvestError, match="outside its `domain` or its range"):
            inverse(y, s=s)
    with fails_at_run_time("outside its `domain` or its range"):
        jax.block_until_ready(jax.jit(inverse)(-1, s=1))
        jax.effects_barrier()
    assert jh.ildj(f, domain=(0, 199), on_invalid="-inf")(200, s=1) == -np.inf
    with refused("more than one period", "(0, k - 1)"):
        jh.inverse(f, jnp.int32(0), domain=(0, 200))(3, s=1)


def test_a_rotation_of_bits():
    x = np.uint32([1, 2**31, 0xDEADBEEF])
    for f in (lambda x: (x << 7) | (x >> 25), lambda x: ((x >> 3) | (x << 29)) ^ 5):
        assert (jh.inverse(f)(f(jnp.asarray(x))) == x).all()
    with refused("could not prove", "add up to 32"):
        jh.inverse(lambda x: (x << 7) | (x >> 26))(x)


INJECTIVE = {
    "xorshift": (lambda n: n ^ (n >> 3), np.uint32([5])),
    "bytes swapped": (lambda n: (n & 255) << 8 | n >> 8, np.uint16([5])),
    "doubled and halved": (lambda n: lax.div(2 * n, 2), np.int32([5])),
    "whole and fraction": (lambda x: (jnp.floor(x), x % 1), X),
    "size and sign": (lambda x: (x**2, x > 0), X),
    "sorted already": (lambda x: jnp.sort(jnp.cumsum(jnp.exp(x))), X),
    "positive": (lambda x: (x + jnp.sqrt(1 + x**2)) ** 2, X),
    "through floats": (lambda n: n.astype(float).astype(np.int8), np.int8([5])),
    "no bits set": (lambda n: n | 0, np.int32([5])),
    "all bits kept": (lambda n: n & -1, np.int32([5])),
    "no shift": (lambda n: n >> 0, np.int32([5])),
    "negation": (lambda b: jnp.equal(b, False), np.array([True])),
    "full precision": (lambda x: jax.lax.reduce_precision(x, 8, 23), np.float32([5])),
}


@pytest.mark.parametrize(**table(INJECTIVE))
def test_what_is_injective_is_not_said_not_to_be(case):
    f, x = case
    with refused("could not prove") as caught:
        jh.inverse(f, x)(f(jnp.asarray(x)))
    assert "not injective" not in str(caught.value)


def test_a_traced_domain_proves_nothing_either_way():
    with refused("could not prove", "constant `domain"):
        jax.jit(lambda low: jh.inverse(jnp.square, domain=(low, None))(4.0))(0.0)
