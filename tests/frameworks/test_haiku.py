"""Haiku."""

import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from helpers import refused, same
from layers import X, check_inner_layer, steps_by_hand

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)
KEY = jax.random.key(0)


@pytest.mark.slow
def test_an_inner_layer():
    init = hk.initializers.RandomNormal()
    model = hk.transform(lambda x: hk.nets.MLP([5, 2], b_init=init, activation=jnp.tanh)(x))
    params = model.init(KEY, X)
    first, second = ((p["w"], p["b"]) for p in params.values())
    check_inner_layer(model.apply, (params, None, X), "mlp/linear_0", first, second)


def noisy(x):
    return hk.dropout(hk.next_rng_key(), 0.5, hk.BatchNorm(True, True, 0.9)(x, is_training=True))


@pytest.mark.slow
def test_state_passes_through_and_a_layer_is_its_output():
    model = hk.transform_with_state(noisy)
    args = (*model.init(KEY, X), KEY, X)
    out, reaps = jh.call_and_reap(jh.tap(model.apply, "batch_norm"))(*args)
    same(out, model.apply(*args))
    same(reaps["batch_norm"], jax.nn.standardize(X, 0), 1e-4)


def test_scan():
    @hk.transform
    def model(x):
        linear = hk.Linear(3, with_bias=False)
        step = lambda h, _: (jh.sow(jnp.tanh(linear(h)), "h", mode="append"), None)  # noqa: E731
        return hk.scan(step, x, None, length=3)[0]

    params = model.init(KEY, X)
    w = params["linear"]["w"]
    reaps, rows = jh.reap(jh.tap(model.apply))(params, KEY, X), steps_by_hand([w] * 3)
    same((jnp.tanh(reaps["linear"]), reaps["h"]), (rows, rows), 1e-5)
    out = jh.plant(jh.tap(model.apply))({"linear": jh.at[1].set(X)}, params, KEY, X)
    same(out, jnp.tanh(jnp.tanh(X) @ w), 1e-5)


def test_a_tap_inside_the_transform_works_or_is_refused():
    def tapped(f):
        return hk.transform_with_state(lambda x: jh.reap(jh.tap(f))(x))

    def linear(x):
        return hk.Linear(2)(x)

    params, state = hk.transform_with_state(linear).init(KEY, X)
    same(tapped(linear).apply(params, state, None, X)[0], {"linear": X @ params["linear"]["w"]})
    with refused("inside `hk.transform`", "jh.tap(model.apply)"):
        tapped(linear).init(KEY, X)
    with refused("inside `hk.transform`"):
        tapped(noisy).apply(*hk.transform_with_state(noisy).init(KEY, X), KEY, X)


def test_a_layers_site_is_its_result_and_not_later_state():
    class Tracking(hk.Module):
        def __call__(self, x):
            y = 2 * x
            hk.set_state("mean", y.mean())
            return y

    model = hk.transform_with_state(lambda x: Tracking()(x))
    same(jh.reap(jh.tap(model.apply))(*model.init(KEY, X), None, X), {"tracking": 2 * X})
