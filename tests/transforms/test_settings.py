"""A program may set JAX's options for a block, and `jit` around it must change nothing."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jitted_or_not
from jax import lax

import jaxharvest as jh

TINY = 2.0**-30  # Lost when it is added to 1 in 32 bits.
X = np.float32([1, 2])


def in_64_bits(x):
    with jax.enable_x64(True):
        h = jh.sow(x.astype(jnp.float64) + TINY, "h")
        return ((h - x) / TINY).astype(jnp.float32)


@pytest.mark.sample(5)
@jitted_or_not
@pytest.mark.parametrize(
    ("plant", "expected"),
    [
        (jh.at[0].add(0.0), [1, 1]),
        (jh.at[1].map(lambda v: v + TINY), [1, 2]),
        (lambda v: v + 2 * TINY, [3, 3]),
        (np.float64(X) + 4 * TINY, [4, 4]),
        ([1 + 5 * TINY, 2.0], [5, 0]),
        (jh.at[0].set(1 + 6 * TINY), [6, 1]),
    ],
)
def test_plants_keep_64_bits(wrap, plant, expected):
    x = jnp.asarray(X)
    assert jh.plant(wrap(in_64_bits))({"h": plant}, x).tolist() == expected
    assert jax.jit(lambda x: jh.plant(wrap(in_64_bits))({"h": plant}, x))(x).tolist() == expected


@jitted_or_not
def test_reaps_keep_64_bits(wrap):
    f, x = wrap(in_64_bits), jnp.asarray(X)
    assert jh.reap(f, reduce=jnp.sum)(x)["h"].item() == 3 + 2 * TINY
    assert jh.reap(f, select={"h": jh.at[1]})(x)["h"].item() == 2 + TINY
    assert jh.reap(f)(x)["h"].tolist() == [1 + TINY, 2 + TINY]


@pytest.mark.sample(1)
@jitted_or_not
def test_loops_keep_64_bits(wrap):
    def step(h, _):
        jh.sow(h + TINY, "last", mode="clobber")
        return jh.sow(h + TINY, "all", mode="append"), None

    def f(x, scale):
        with jax.enable_x64(True):
            h, _ = step(x.astype(jnp.float64), None)
            h, _ = lax.scan(step, h, length=2)
            h = h.astype(jnp.float32)
        return jh.sow(h * scale, "narrow")

    steps = [1 + TINY, 1 + 2 * TINY, 1 + 3 * TINY]
    reaps = jh.reap(wrap(f), reduce={"narrow": lambda v: jnp.ones(2)})(jnp.float32(1), 2.0)
    assert (reaps["all"].tolist(), reaps["last"].item()) == (steps, steps[-1])
    assert reaps["narrow"].dtype == np.float32
    assert jh.reap(wrap(f))(jnp.float32(1), 2.0)["all"].tolist() == steps
    assert jh.reap(wrap(f), capacity=3)(jnp.float32(1), 2.0)["all"].values.tolist() == steps


def test_tapped_sites_keep_64_bits():
    def f(x):
        with jax.enable_x64(True):
            with jax.named_scope("h"):
                h = x.astype(jnp.float64) + TINY
            return ((h - x) / TINY).astype(jnp.float32)

    tapped, x = jh.tap(f), jnp.asarray(X)
    assert jh.plant(tapped)({"h": lambda v: v + TINY}, x).tolist() == [2, 2]
    assert jh.reap(tapped, reduce=jnp.sum)(x)["h"].item() == 3 + 2 * TINY


@jitted_or_not
def test_gradients_keep_64_bits(wrap):
    def f(x):
        with jax.enable_x64(True):
            h = jh.sow(x.astype(jnp.float64) + TINY, "h")
            return (h * h).sum().astype(jnp.float32)

    _, reaps, grads = jh.reap_grads(wrap(f))(jnp.asarray(X))
    assert reaps["h"].tolist() == [1 + TINY, 2 + TINY]
    assert grads["h"].tolist() == [2 + 2 * TINY, 4 + 2 * TINY]


@jitted_or_not
def test_handlers_keep_64_bits(wrap):
    def add(calls, a, b):
        return a + b + TINY, calls + 1

    out, calls = jh.handle(wrap(in_64_bits), {"add": add})(np.int32(0), jnp.asarray(X))
    assert (out.tolist(), calls) == ([2, 2], 1)


@jitted_or_not
def test_state_keeps_64_bits(wrap):
    def f(x):
        with jax.enable_x64(True):
            h = jh.state.variable("h", lambda: jnp.ones((), jnp.float64))
            jh.state.assign("h", h + TINY)
        return x

    _, state = jh.state.pure(wrap(f))({}, None, 1.0)
    assert state["h"].item() == 1 + TINY


@pytest.mark.sample(1)
@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_sweeps_keep_64_bits(method):
    value = np.float64(X) + 3 * TINY
    sweep = jh.sweep(lambda x: in_64_bits(x).sum(), "h", axes=0, value=value, method=method)
    assert sweep(jnp.asarray(X)).tolist() == [4, 4]


def test_an_inverse_goes_through_64_bits():
    def f(x):
        with jax.enable_x64(True):
            return jnp.exp(2 * x.astype(jnp.float64)).astype(jnp.float32)

    x, ildj = jh.inverse_and_ildj(f)(np.exp(2 * X))
    np.testing.assert_allclose(x, X, rtol=1e-6)
    np.testing.assert_allclose(ildj, -2 * np.log(2) - 6, rtol=1e-6)
    assert x.dtype == np.float32
    np.testing.assert_allclose(jh.call_and_ldj(f)(X)[1], 2 * np.log(2) + 6, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.enable_x64(True),
    ],
)
def test_functions_run_under_the_settings_of_each_execution(setting):
    def noise(v):
        return jax.random.uniform(jax.random.key(0), (3,)).astype(v.dtype)

    @jax.jit
    def f(x):
        with setting():
            inside = jh.sow(x, "h", mode="append")
        return inside, jh.sow(x, "h", mode="append")

    x = jnp.zeros(3)
    with setting():
        inside = noise(x)
    expected = np.stack([inside, noise(x)])
    assert not np.allclose(*expected)
    np.testing.assert_array_equal(jh.plant(f)({"h": noise}, x), expected)
    np.testing.assert_array_equal(jh.reap(f, reduce=noise)(x)["h"], expected)
    scaled = jh.plant(lambda x: jax.jvp(f, (x,), (x + 1,))[1])({"h": lambda v: v * noise(v)}, x)
    np.testing.assert_array_equal(scaled, expected)


def test_a_plant_has_the_precision_of_its_site():
    @jax.jit
    def f(x):
        with jax.default_matmul_precision("highest"):
            return jh.sow(x, "h")

    jaxpr = jax.make_jaxpr(lambda x: jh.plant(f)({"h": lambda v: v @ v}, x))(jnp.eye(2))
    assert "Precision.HIGHEST" in str(jaxpr)


def test_a_cached_site_does_not_keep_the_callers_kind_of_key():
    f = jax.jit(lambda x: jh.sow(x, "h"))

    def noise(_):
        return jax.random.uniform(jax.random.key(0))

    for setting in (jax.default_prng_impl("rbg"), contextlib.nullcontext()):
        with setting:
            assert jh.plant(f)({"h": noise}, 0.0) == noise(0.0)


@pytest.mark.sample(1)
@jitted_or_not
def test_first_nan_keeps_64_bits(wrap):
    def f(x):
        with jax.enable_x64(True):
            small = (x.astype(jnp.float64) + TINY) - x
            return jnp.log(-small / small).astype(jnp.float32)

    assert jh.first_nan(wrap(f))(jnp.asarray(X)).primitive == "log"
