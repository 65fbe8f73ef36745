"""Flows whose conditioner is causal attention, as in TarFlow."""

import functools

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated.causal import ATTENTION, shifted
from helpers import refused, same
from jacobians import check, points, table
from jax import lax, nn
from jax.experimental import checkify

import jaxharvest as jh

pytestmark = [pytest.mark.sample(1), pytest.mark.unoptimised]

T, C = 5, 2
X, W = points(T, C), points(3, C, C, seed=1)
CAUSAL = np.tri(T, dtype=bool)
LEAKING = CAUSAL.copy()
LEAKING[2, 3] = True


def affine(x, h):
    return (x - shifted(h)) * jnp.exp(-jnp.tanh(shifted(h)))


def flow(attend):
    return lambda x, w, mask=CAUSAL: affine(x, attend(*(x @ w), mask))


@pytest.mark.parametrize(**table(ATTENTION))
def test_each_spelling_of_the_mask(case):
    check(flow(case), X, kwargs=dict(w=W))


@pytest.mark.parametrize(**table(ATTENTION))
def test_a_mask_that_leaks_one_element_is_refused(case):
    with refused("could not prove"):
        jh.call_and_ldj(functools.partial(flow(case), mask=LEAKING))(X, w=W)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["-1e9", "added -1e4", "linear"])
def test_a_traced_mask_is_checked_when_the_program_runs(name):
    f = flow(ATTENTION[name])

    @jax.jit
    def both(mask):
        y, ldj = jh.call_and_ldj(f)(X, w=W, mask=mask)
        return jh.inverse_and_ildj(f)(f(jnp.asarray(X), W, mask), w=W, mask=mask), (y, ldj)

    (x, ildj), (y, ldj) = both(CAUSAL)
    same((x, y, -ildj), (X, f(X, W), ldj), 1e-5)
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(both(LEAKING)))


@pytest.mark.parametrize(("mask", "fill"), [(np.tri(T, k=-1, dtype=bool), -1e9), (CAUSAL, -5.0)])
def test_a_row_that_is_all_masked_or_a_shallow_mask_hides_nothing(mask, fill):
    with refused("could not prove"):
        jh.inverse(lambda x: affine(x, nn.softmax(jnp.where(mask, x @ x.T, fill)) @ x))(X)


def stacked(attend, x, w, mask=CAUSAL):
    def layer(h, w):
        h += attend(*(nn.standardize(h, epsilon=1.0) @ w), mask)
        return h + nn.gelu(h @ w[0]) / 2, None

    return affine(x, lax.scan(layer, x, jnp.stack([w, w[::-1]]))[0])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "traced"), [("added -1e4", {}), ("-inf", {"mask": CAUSAL})])
def test_a_scan_over_attention_layers(name, traced):
    check(functools.partial(stacked, ATTENTION[name]), X, kwargs=dict(w=W, **traced))
    with refused("could not prove"):
        jh.inverse(lambda x: stacked(ATTENTION[name], x, W, LEAKING))(X)


def biased(hide):
    """The scores are `bias`, which may be large enough to show through a finite mask."""
    return lambda bias: lambda q, k, v, mask: nn.softmax(hide(q @ k.T + bias, mask)) @ v


SHOWING = {
    "added": (biased(lambda s, m: s - 1e4 * ~m), 1e4 * ~CAUSAL),
    "selected": (biased(lambda s, m: jnp.where(m, s, -1e4)), -1e4 * CAUSAL),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "scanned"), [("added", False), ("selected", True)])
def test_weights_that_do_not_underflow_give_no_number(name, scanned):
    attend, bias = SHOWING[name]

    def f(x, bias):
        return stacked(attend(bias), x, W) if scanned else flow(attend(bias))(x, W)

    for transformation in (jh.inverse_and_ildj, jh.call_and_ldj):
        checked = jax.jit(checkify.checkify(transformation(f)))
        assert checked(X, bias=0 * bias)[0].get() is None
        error, (x, log_det) = checked(X, bias=bias)
        assert "attention weight that is masked" in error.get()
        assert np.isnan([*x.ravel(), log_det]).all()


@pytest.mark.slow
def test_such_an_event_has_no_density_and_no_gradient():
    attend, bias = SHOWING["added"]

    def f(x, w, bias):
        return flow(attend(bias))(x, w)

    def density(w):
        return jh.call_and_ldj(f, on_invalid="-inf")(X, w=w, bias=bias)[1]

    value, slopes = jax.jit(jax.value_and_grad(density))(W)
    assert value == -np.inf
    assert not slopes.any()


def builtin(x, w):
    q, k, v = (own.reshape(*x.shape, 1) for own in (x @ w[0], x @ w[1], x @ w[2]))
    return nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)


def by_flax(x, w):
    layer = linen.MultiHeadDotProductAttention(2, param_dtype=x.dtype)
    mask = linen.make_causal_mask(x[..., 0])
    return layer.apply(layer.init(jax.random.key(0), jnp.ones_like(x)), x @ w[0], mask=mask)


def by_equinox(x, w):
    layer = eqx.nn.MultiheadAttention(2, C, key=jax.random.key(0))
    return layer(*(x @ w), mask=jnp.tril(jnp.ones((T, T), bool)))


def in_place_of(attention):
    return lambda x, w: affine(x, x + attention(x, w))


def two_blocks(x, w):
    def block(x, w):
        return flow(ATTENTION["-inf"])(x, w)[::-1], None

    return lax.scan(block, x, jnp.stack([w, -w]))[0]


def start_token(x, w):
    h = jnp.concatenate([w[0, :1], x[:-1]])
    return x * jnp.exp(jnp.tanh(ATTENTION["least"](*(h @ w), CAUSAL)))


def strict(x, w):
    return x + nn.softmax(shifted(x) @ w[0] @ x.T, where=np.tri(T, k=-1, dtype=bool)) @ x


MODELS = {
    "a batch of heads": (in_place_of(builtin), points(2, T, C)),
    "flax": (in_place_of(by_flax), X),
    "equinox": (in_place_of(by_equinox), X),
    "remat": (in_place_of(jax.checkpoint(by_equinox)), X),
    "tril": (in_place_of(lambda x, w: jnp.tril(x @ w[0] @ x.T) @ x / 9), X),
    "known weights": (in_place_of(lambda x, w: ATTENTION["-1e9"](X @ w[0], X, x, CAUSAL)), X),
    "flipped blocks": (two_blocks, X),
    "start token": (start_token, X),
    "strict mask": (strict, X),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(MODELS))
def test_models(case):
    # `dot_product_attention` takes its softmax in single precision.
    check(*case, kwargs=dict(w=W), tolerance=1e-6 if case[1].ndim == 3 else 1e-9)


@pytest.mark.slow
def test_derivatives():
    """The inverse undoes the function for any parameters, so this total is constant."""
    attend = ATTENTION["added -1e4"]
    f = flow(attend)

    def total(w):
        x, ildj = jh.inverse_and_ildj(f)(f(jnp.asarray(X), w), w=w)
        return jnp.sin(x).sum() + ildj - jnp.tanh(shifted(attend(*(X @ w), CAUSAL))).sum()

    with jax.enable_x64():
        same(jax.jit(jax.grad(total))(W), 0 * W, 1e-9)


@pytest.mark.slow
def test_half_precision():
    f, x, w = in_place_of(builtin), jnp.bfloat16(X), jnp.bfloat16(W / 2)
    y, ldj = jax.jit(jh.call_and_ldj(f))(x, w=w)
    found, ildj = jax.jit(jh.inverse_and_ildj(f))(y, w=w)
    same((np.float32(found), -ildj), (X, ldj), 0.05)


@pytest.mark.slow
def test_the_inverse_takes_a_pass_for_each_token():
    def f(x):
        return flow(ATTENTION["added -1e4"])(x, points(3, 4, 4), np.tri(40, dtype=bool))

    loops = [e for e in jax.make_jaxpr(jh.inverse(f))(points(40, 4)).eqns if "length" in e.params]
    assert [eqn.params["length"] for eqn in loops] in ([39], [40])


@pytest.mark.slow
def test_the_density_of_a_sampler_that_attends_takes_one_pass():
    def sample(z, w):
        def fill(t, x):
            h = shifted(ATTENTION["-inf"](*(x @ w), CAUSAL))
            return x.at[t].set(z[t] * jnp.exp(jnp.tanh(h[t])) + h[t])

        return lax.fori_loop(0, T, fill, jnp.zeros_like(z))

    check(sample, X, kwargs=dict(w=W))
    assert f"{T}x{T}x{T}" not in jax.jit(jh.inverse(sample)).lower(X, w=W).as_text()
