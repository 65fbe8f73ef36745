"""Arguments and `#n` stack by layer, in every framework and every experiment, scanned or not."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import ninjax as nj
import numpy as np
import pytest
from helpers import import_nnx

import jaxharvest as jh

H, TABLES = jnp.array([0.3, -0.2]), jnp.array([[0.5, 0.7], [-0.4, 0.9], [0.8, -0.6]])
NAMES = {
    "in": "**/block:in",
    "table": "**/block:arg1",
    "gain": "**/block:gain",
    "inner": "**/block/inner#1",
    "add": "**/block:add#1",
}


def squash(self, x):
    return jnp.tanh(x)


def block(self, h, table, gain=None):
    h = h + self.inner(h)
    return (h + self.inner(h * table)) * gain


def by_hand(changes):
    """The loss and the values, if `changes[name][layer]` is added to each."""
    h, seen = H, {name: [] for name in NAMES}

    def site(name, x):
        seen[name].append(x := x + changes[name][len(seen[name])])
        return x

    for table in TABLES:
        h, table, gain = site("in", h), site("table", table), site("gain", table)
        h = h + jnp.tanh(h)
        h = site("add", h + site("inner", jnp.tanh(h * table))) * gain
    return (h**2).sum(), {name: jnp.stack(rows) for name, rows in seen.items()}


def step(layer, h, table):
    return layer(h, table, gain=table), None


def unrolled(f, h, tables):
    for table in tables:
        h, _ = f(h, table)
    return h, None


def in_linen(is_scanned):
    class Inner(nn.Module):
        def __call__(self, x):  # Linen would add the name of any other function to the scope.
            return squash(self, x)

    class Block(nn.Module):
        def setup(self):
            self.inner = Inner()

        def __call__(self, h, table, gain=None):
            return block(self, h, table, gain)

    class Step(nn.Module):
        @nn.compact
        def __call__(self, h, table):
            return step(Block(name="block"), h, table)

    if is_scanned:
        return functools.partial(nn.scan(Step)().apply, {})
    return functools.partial(unrolled, functools.partial(Step().apply, {}))


def kinds(base, method="__call__"):
    """The classes of a block, whose `inner` is set by its maker, and of that inner layer."""
    return (type(base)(f.__name__, (base,), {method: f}) for f in (block, squash))


def in_haiku(is_scanned):
    def net(h, tables):
        class Block(hk.Module):
            __call__ = block
            inner = functools.cached_property(lambda self: inner(name="inner"))

        _, inner = kinds(hk.Module)
        layer = Block(name="block")
        return (hk.scan if is_scanned else unrolled)(functools.partial(step, layer), h, tables)

    return functools.partial(hk.transform(net).apply, {}, None)


def in_keras(is_scanned):
    outer, inner = kinds(keras.layers.Layer, "call")
    layer = outer(name="block")
    layer.inner = inner(name="inner")
    step(layer, H, H)  # Builds them.
    return stack(layer, is_scanned)


def in_ninjax(is_scanned):
    outer, inner = kinds(nj.Module)
    layer = outer(name="block")
    layer.inner = inner(name="inner")
    net = nj.pure(
        functools.partial(nj.scan if is_scanned else unrolled, lambda *a: step(layer, *a))
    )
    return lambda h, tables: net({}, h, tables, seed=0)[1]


def in_nnx(is_scanned):
    nnx = import_nnx()
    outer, inner = kinds(nnx.Module)
    layer = outer()
    layer.inner = inner()
    layer = jh.add_scopes({"block": layer})["block"]
    if is_scanned:
        return functools.partial(nnx.scan(step, in_axes=(None, nnx.Carry, 0)), layer)
    return stack(layer, False)


def in_equinox(is_scanned):
    class Inner(eqx.Module):
        __call__ = squash

    class Block(eqx.Module):
        inner: Inner
        __call__ = block

    return stack(jh.add_scopes({"block": Block(Inner())})["block"], is_scanned)


def stack(layer, is_scanned):
    loop = jax.lax.scan if is_scanned else unrolled
    return functools.partial(loop, functools.partial(step, layer))


def close(ours, expected):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), ours, expected
    )


@pytest.mark.sample(1)
@pytest.mark.parametrize("is_scanned", [True, False], ids=["scanned", "unrolled"])
@pytest.mark.parametrize("make", [in_linen, in_haiku, in_keras, in_ninjax, in_nnx, in_equinox])
def test_each_experiment_matches_the_model_by_hand(make, is_scanned):
    model, zeros = make(is_scanned), dict.fromkeys(NAMES, jnp.zeros((3, 2)))
    f = jh.tap(lambda h: (model(h, TABLES)[0] ** 2).sum(), NAMES)
    (loss, values), grads = jax.value_and_grad(by_hand, has_aux=True)(zeros)
    close(jh.reap_grads(f)(H), (loss, values, grads))
    for name, rows in values.items():
        zeroed = [by_hand(zeros | {name: zeros[name].at[i].set(-rows[i])})[0] for i in range(3)]
        close(jh.plant(f)({name: jh.at[1].set(0.0)}, H), zeroed[1])
        close(jh.sweep(f, name, axes=0)(H), np.array(zeroed))
        value, resume = jh.cut(f, name, step=1)(H)
        close((value, resume(0 * value)), (rows[1], zeroed[1]))
