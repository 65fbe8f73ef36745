"""Integrated gradients: their sums, their warning, their blind spots and their cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    append,
    clobber,
    compilations,
    jitted_or_not,
    loop,
    normal,
    refused,
    same,
    temporaries,
)
from jax import lax

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)
X, WS = jnp.array([1.0, 2.0, 3.0]), normal(3, 4, 4) / 2


def shares(f, axes=0, **options):
    metric = lambda x: f(jh.sow(x, "h"))  # noqa: E731
    return jh.sweep(metric, "h", axes=axes, method="integrated", change=True, **options)


def scanned(ws, x):
    return jnp.sin(lax.scan(lambda h, w: (append(jnp.tanh(h @ w)), None), x, ws)[0]).sum()


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "batch_size"), [(2, None), (7, 3), (601, 64)])
def test_a_product_is_shared_equally(steps, batch_size):
    same(shares(jnp.prod, steps=steps, batch_size=batch_size)(X), [-2, -2, -2], 1e-5)


def test_the_lanes_of_an_execution_move_together():
    f = lambda x: jax.vmap(lambda x: jh.sow(x, "h"))(x).prod()  # noqa: E731
    same(jh.sweep(f, "h", axes=0, method="integrated")(X), [4, 4, 4], 1e-5)


@pytest.mark.slow
def test_so_do_the_executions_of_a_clobbered_site():
    f = lambda x: loop(lambda h: jnp.sin(clobber(h)) + h[::-1], x, 3).prod()  # noqa: E731
    got = jh.sweep(f, "h", axes=0, value=jnp.cos, method="integrated", change=True, steps=64)(X)
    same(got.sum(), jh.plant(f)({"h": jnp.cos}, X) - f(X), 1e-5)


def test_a_saturated_sigmoid_has_a_share():
    got = shares(lambda h: jax.nn.sigmoid(h).sum(), value=0.0)(jnp.array([20.0, -20.0]))
    same(got, [-0.5, 0.5], 1e-4)


def normalised(h):
    return ((h - h.mean()) / jnp.sqrt(h.var() + 1e-5)) @ jnp.array([1.0, -2.0, 4.0])


@pytest.mark.slow
@pytest.mark.parametrize("size", [0.01, 0.1, 1.0])
def test_a_norm_near_a_zero_value(size):
    same(shares(normalised)(size * X).sum(), -normalised(size * X), 5e-3)


@pytest.mark.slow
def test_an_effect_that_is_not_finite_warns():
    with pytest.warns(UserWarning, match="changes the metric by -inf"):
        assert np.isfinite(shares(lambda h: jnp.log(h).sum(), steps=256)(X)).all()


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap, jax.jacrev])
def test_a_miss_warns(wrap):
    def f(xs):
        return (lax.map(lambda x: normalised(append(x)), xs) * X[:2]).sum()

    def run(steps):
        sweep = jh.sweep(f, "h", axes=(0, 1), method="integrated", steps=steps)
        xs = jnp.stack([X / 100, 300 * X])
        jax.block_until_ready(wrap(sweep)(jnp.stack([xs, xs / 1e5]) if wrap is jax.vmap else xs))
        jax.effects_barrier()

    words = r"Site 'h'.*`steps=16`.* execution 1 sum to .* by -7.348, so they miss by .*`steps=64`"
    with pytest.warns(UserWarning, match=words) as caught:
        run(16)
    assert [warning.filename for warning in caught] == [__file__]
    run(256)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "dtype"),
    [
        (lambda h: 1e3 + jnp.sin(h).sum(), "float32"),
        (lambda h: (1e5 + jnp.sin(h).sum() / 10) - 1e5, "float32"),
        (lambda h: (h - h.mean()).sum(), "float32"),
        (lambda h: jnp.diff(100 + jnp.tanh(h).sum(0)[:2])[0] / 7, "float32"),
        (lambda h: jnp.tanh(h @ WS[0].astype(h.dtype)).astype(float).sum(), "bfloat16"),
    ],
)
def test_rounding_is_no_miss(f, dtype):
    x = normal(64, 4).astype(dtype)
    for size in (1e-7, 1e-6, 1e-5) if dtype == "float32" else (4e-3, 1e-2, 1.0):
        assert np.isfinite(shares(f, value=x * (1 + size))(x)).all()


@pytest.mark.slow
@jitted_or_not
@pytest.mark.parametrize("masked", [-1e9, -np.inf])
def test_a_patch_that_unmasks_a_score_has_no_share(masked, wrap):
    f, x = lambda h: jax.nn.softmax(h) @ X, X.at[1].set(masked)
    same(np.isnan(wrap(shares(f))(x)), [False, True, False])
    got = wrap(shares(f, select=jh.at[::2]))(x)
    same(got.sum(), f(x.at[::2].set(0)) - f(x), 1e-5)


@pytest.mark.slow
def test_nor_has_one_that_crosses_a_jump_or_ends_at_infinity():
    same(shares(lambda h: (h * (h > 1.5)).sum(), value=2.5)(X), [np.nan, 0.5, -0.5], 1e-5)
    same(shares(jnp.sum, value=[0, -np.inf, 0])(X), [-1, np.nan, -3], 1e-5)


def test_a_metric_that_a_gradient_misses_is_refused():
    with refused("'h'", "only through steps without a gradient"):
        shares(lambda h: 1.0 * h.argmax())(X)
    with refused("'h'", "partly through `argmax`"):
        shares(lambda h: h.sum() + h.argmax())(X)
    with refused("real floats"):
        shares(jnp.argmax)(X)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
def test_strict_flags(dtype):
    sweep = shares(lambda h: h.real.astype(np.float32).sum(), select=jh.at[[1, 1]], axes=(1,))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        same(sweep(np.arange(4).reshape(2, 2).astype(dtype)), [-2, -3], 1e-5)


@pytest.mark.slow
def test_a_second_call_compiles_nothing():
    sweep = lambda gain: jh.sweep(  # noqa: E731
        scanned, "h", axes=(0, 1), value=lambda z: gain * z, method="integrated"
    )
    x = normal(2, 4)
    sweep(0.5)(WS, x)
    with compilations() as events:
        sweep(0.25)(WS, x)
    assert not events


@pytest.mark.slow
def test_it_can_be_exported():
    exported = jax.export.export(jax.jit(shares(jnp.prod)))(X)
    same(exported.call(X), [-2, -2, -2], 1e-5)


def test_an_outer_plant():
    sweep = shares(lambda h: h.prod() * clobber(1.0, "gain"))
    same(jax.jit(jh.plant(sweep))({"gain": 2.0}, X), [-4, -4, -4], 1e-5)


@pytest.mark.slow
def test_only_the_selected_executions_run():
    runs = []

    def f(ws, x):
        jax.debug.callback(lambda: runs.append(1))
        return scanned(ws, x)

    jh.sweep(f, "h", axes=0, select=jh.at[[1, 1]], method="integrated", steps=5)(WS, normal(2, 4))
    jax.effects_barrier()
    assert len(runs) == 5 + 2 + 1  # The points, the ends, and the metric itself.


@pytest.mark.slow
def test_memory_follows_the_batch_size_and_not_the_steps():
    ws, x = normal(6, 64, 64), normal(128, 64)

    def memory(**options):
        return temporaries(
            jh.sweep(scanned, "h", axes=(0, 1, 2), method="integrated", **options), ws, x
        )

    assert memory(steps=64, batch_size=2) < 1.1 * memory(steps=8, batch_size=2)
    assert memory(steps=64, batch_size=32) > 4 * memory(steps=64, batch_size=2)
    assert memory(steps=64, memory=2**20) < 1.1 * memory(steps=64, batch_size=2)
