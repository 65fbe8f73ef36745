"""Equinox, and the solvers that are built on it."""

import copy
import pickle

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from helpers import same
from layers import X, check_inner_layer, steps_by_hand

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)
KEY = jax.random.key(0)


class Net(eqx.Module):
    mlp: eqx.nn.MLP

    def __call__(self, x):
        return self.mlp(x)


@pytest.mark.slow
def test_an_inner_layer():
    model = jh.add_scopes(Net(eqx.nn.MLP(3, 2, 5, 1, jnp.tanh, key=KEY)))
    first, second = ((layer.weight.T, layer.bias) for layer in model.mlp.layers)
    name = "mlp/layers/0"
    check_inner_layer(
        jax.vmap(jh.tap(model, [name, f"{name}:in"])), (X,), name, first, second, False
    )
    f = jh.tap(eqx.filter_jit(lambda m, x: m(x)), f"{name}:in")
    same(eqx.filter_jit(jh.reap(f))(model, X[0]), {f"{name}:in": X[0]})


def test_without_add_scopes_the_names_are_those_of_classes():
    model = eqx.nn.MLP(3, 3, 3, 1, jnp.tanh, use_bias=False, use_final_bias=False, key=KEY)
    reaps = jh.reap(jax.vmap(jh.tap(model, "**/eqx.nn.Linear")))(X)
    rows = jnp.tanh(reaps["eqx.nn.MLP/eqx.nn.Linear"]).swapaxes(0, 1)
    same(rows, steps_by_hand([layer.weight.T for layer in model.layers]), 1e-5)


@pytest.mark.slow
def test_a_scoped_model_is_equal():
    original = Net(eqx.nn.MLP(3, 2, 5, 1, key=KEY))
    model = jh.add_scopes(original)
    assert isinstance(model, Net)
    assert isinstance(model.mlp.layers[0], eqx.nn.Linear)
    assert type(original.mlp) is eqx.nn.MLP
    assert repr(model) == repr(original)
    for (path, leaf), pair in zip(*map(jax.tree.leaves_with_path, (model, original)), strict=True):
        assert (path, id(leaf)) == (pair[0], id(pair[1]))
    assert eqx.tree_equal(jh.add_scopes(model), jh.add_scopes(original))
    same(model(X[0]), original(X[0]))

    grads = eqx.filter_grad(lambda m: m(X[0]).sum())(model)
    model = eqx.tree_at(
        lambda m: m.mlp.layers[1].bias, eqx.apply_updates(model, grads), jnp.ones(2)
    )
    assert list(jh.sites(jh.tap(model))(X[0])) == ["mlp/layers/0", "mlp/layers/1", "mlp"]
    assert list(jh.sites(jh.tap(jh.add_scopes(model.mlp)))(X[0])) == ["layers/0", "layers/1"]


def test_copies_keep_their_scopes_and_pickles_hold_the_original_classes():
    original = eqx.nn.Sequential([eqx.nn.Linear(3, 2, key=KEY)])
    model = jh.add_scopes(original)
    assert eqx.tree_equal(copy.deepcopy(model), copy.copy(model), model)
    assert b"jaxharvest" not in pickle.dumps(model)
    assert eqx.tree_equal(pickle.loads(pickle.dumps(model)), original)
    assert list(jh.sites(jh.tap(jh.add_scopes(original.__call__)))(X[0])) == ["layers/0"]


def test_a_shared_module_stays_shared():
    linear, tanh = eqx.nn.Linear(3, 3, False, key=KEY), eqx.nn.Lambda(jnp.tanh)
    model = jh.add_scopes(eqx.nn.Sequential([linear, tanh, linear, tanh]))
    assert model.layers[0] is model.layers[2]
    rows = jh.reap(jax.vmap(jh.tap(model)))(X)["layers/1"].swapaxes(0, 1)
    same(rows, steps_by_hand([linear.weight.T] * 2), 1e-5)


@pytest.mark.slow
def test_a_sequential_with_state():
    def make():
        norm = eqx.nn.BatchNorm(3, "batch", mode="batch")
        return eqx.nn.Sequential([norm, eqx.nn.Dropout(0.5)])

    original = make()
    state = eqx.nn.State(original)

    def run(model):
        return jax.vmap(lambda x: model(x, state, key=KEY), out_axes=(0, None), axis_name="batch")(
            X
        )

    out, reaps = jh.call_and_reap(lambda: run(jh.tap(jh.add_scopes(original))))()
    same(out, run(original))
    same(reaps["layers/0"], jax.nn.standardize(X, 0), 1e-4)


@pytest.mark.slow
def test_a_scan_over_stacked_layers():
    class Stack(eqx.Module):
        layers: eqx.nn.Linear

        def __call__(self, x):
            return jax.lax.scan(lambda h, layer: (jnp.tanh(layer(h)), None), x, self.layers)[0]

    layers = jax.vmap(lambda key: eqx.nn.Linear(3, 3, key=key))(jax.random.split(KEY, 3))
    reaps = jh.reap(jax.vmap(jh.tap(jh.add_scopes(Stack(layers)), "layers:in")))(X)
    rows = steps_by_hand(layers.weight.mT, layers.bias)
    same(reaps["layers:in"].swapaxes(0, 1), jnp.stack([X, *rows[:2]]), 1e-5)


def test_the_iterates_of_newtons_method():
    def solve(y):
        return optx.root_find(lambda y, _: y**2 - 2, optx.Newton(1e-6, 1e-6), y).value

    out, reaps = jax.jit(jh.call_and_reap(jh.tap(solve, ":while0"), capacity=20))(jnp.array(5.0))
    buffer, expected = reaps[":while0"], [5.0]
    for _ in range(buffer.count):
        expected.append((expected[-1] + 2 / expected[-1]) / 2)
    assert buffer.count >= 5
    same(out, 2**0.5)
    assert any(
        np.allclose(leaf[: buffer.count], expected[1:]) for leaf in buffer.values if leaf.ndim == 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("tapped", [False, True])
def test_a_diffrax_vector_field(tapped):
    def field(t, y, args):
        with jax.named_scope("decay"):
            slope = -y
        return slope if tapped else jh.sow(slope, "decay", mode="append")

    def solve(y):
        return diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Heun(), 0, 1, 0.25, y).ys[0]

    f = jh.tap(solve, {"decay": "**/decay"}) if tapped else solve
    out, reaps = jax.jit(jh.call_and_reap(f, capacity=10))(1.0)
    starts = (1 - 0.25 + 0.25**2 / 2) ** np.arange(5)
    stages = np.stack([starts[:4], 0.75 * starts[:4]], 1).ravel()
    same((out, reaps["decay"].count, reaps["decay"].values[:8]), (starts[4], 8, -stages))
    same(reaps["decay"].steps[:8], [[i, j] for i in range(4) for j in range(2)])
    same(jh.plant(f)({"decay": 2.0}, 1.0), 3)
    slope, again = jax.jit(jh.call_and_reap(jax.grad(f), capacity=30))(1.0)
    same((slope, again["decay"].values[:8]), (starts[4], -stages))


@pytest.mark.parametrize("place", [0, 2])
def test_a_layer_that_joins_after_add_scopes_is_never_missed(place):
    layers = [eqx.nn.Linear(2, 2, key=jax.random.key(i)) for i in range(3)]
    old, x = jh.add_scopes(eqx.nn.Sequential(layers[:2])), jnp.ones(2)
    grown = (*old.layers[:place], layers[2], *old.layers[place:])
    model = eqx.tree_at(lambda m: m.layers, old, grown)
    for f, pattern in [(model, "layers/*"), (jax.named_call(model, name="m"), "m/layers/*:in")]:
        with pytest.raises(jh.HarvestError, match=f"'layers/{place}'.*add_scopes.*again"):
            jh.reap(jh.tap(f, {"h": pattern}))(x)
    assert list(jh.reap(jh.tap(model, "layers/1"))(x)) == ["layers/1"]
    assert len(jh.reap(jh.tap(jh.add_scopes(model), {"h": "layers/*"}))(x)["h"]) == 3
    partly = eqx.nn.Sequential([old, layers[2]])  # Only a part was ever meant to have scopes.
    assert len(jh.reap(jh.tap(partly, {"h": "**/layers/*"}))(x)["h"]) == 2
