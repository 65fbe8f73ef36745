"""Flax linen."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from helpers import refused, same
from layers import X, check_inner_layer, steps_by_hand

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)
KEY = jax.random.key(0)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(5, bias_init=nn.initializers.normal(1))(x)
        return nn.Dense(2)(jnp.tanh(x))


class Layer(nn.Module):
    @nn.compact
    def __call__(self, h, _=None):
        return jnp.tanh(nn.Dense(3, use_bias=False)(h)), None


@pytest.mark.slow
def test_an_inner_layer():
    variables = MLP().init(KEY, X)
    first, second = ((p["kernel"], p["bias"]) for p in variables["params"].values())
    check_inner_layer(MLP().apply, (variables, X), "MLP/Dense_0", first, second)
    source = jh.sites(jh.tap(MLP().apply))(variables, X)["MLP/Dense_0"].source
    assert source == f"{__file__}:{inspect.getsourcelines(MLP)[1] + 3}"
    assert jh.add_scopes(model := MLP()) is model


@pytest.mark.slow
def test_every_layer_equals_what_linen_captures():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(False)(nn.Dense(4, dtype=jnp.bfloat16)(x))
            x = nn.Dropout(0.5, deterministic=False)(nn.LayerNorm()(x))
            return MLP()(nn.MultiHeadAttention(2)(x))

    variables = Net().init(KEY, X)
    options = dict(rngs={"dropout": KEY}, mutable=["batch_stats", "intermediates"])
    out, state = Net().apply(variables, X, capture_intermediates=True, **options)
    (tapped, updated), reaps = jh.call_and_reap(jh.tap(Net().apply))(variables, X, **options)
    same((tapped, updated["batch_stats"]), (out, state["batch_stats"]))
    captured = jax.tree.leaves_with_path(state["intermediates"])
    assert len(captured) == 13
    for path, value in captured:
        same(reaps["/".join(["Net", *(key.key for key in path[:-2])])], value)
    same(
        jh.reap(jh.tap(Net().apply, "**/Dense_0:in"))(variables, X, **options)["Net/Dense_0:in"], X
    )


@pytest.mark.slow
@pytest.mark.parametrize("layer", [Layer, nn.remat(Layer)], ids=["plain", "remat"])
def test_scan_over_layers(layer):
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            scanned = nn.scan(
                layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
            )
            return scanned(name="layers")(x, None)[0]

    variables = Stack().init(KEY, X)
    (weights,) = jax.tree.leaves(variables)
    f = jh.tap(Stack().apply, {"pre": "**/Dense_0"})
    same(jnp.tanh(jh.reap(f)(variables, X)["pre"]), steps_by_hand(weights), 1e-5)
    out = jh.plant(f)({"pre": jh.at[1].set(X)}, variables, X)
    same(out, jnp.tanh(jnp.tanh(X) @ weights[2]), 1e-5)


@pytest.mark.slow
def test_the_first_pass_of_a_scan_holds_no_sites():
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, h, _):
            drive = jh.sow(nn.Dense(3, name="drive")(X), "drive", mode="append")
            return jh.sow(h + drive, "h", mode="append"), None

    model = nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False}, length=2)()
    variables = model.init(KEY, X, None)
    drive = nn.Dense(3).apply({"params": variables["params"]["drive"]}, X)
    twice, h = jnp.stack([drive] * 2), jnp.stack([X + drive, X + 2 * drive])
    same(jh.reap(model.apply)(variables, X, None), {"drive": twice, "h": h})
    reaps = jh.reap(jh.tap(model.apply, {"tapped": "**/drive"}))(variables, X, None)
    same(reaps, {"drive": twice, "h": h, "tapped": twice})


def test_instances_of_nn_jit_are_separate_executions():
    jitted = nn.jit(Layer)

    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jitted(name="j2")(jitted(name="j1")(x)[0])[0]

    variables = Twice().init(KEY, X)
    weights = jax.tree.leaves(variables)
    f = jh.tap(Twice().apply, {"pre": "**/Dense_0"})
    same(jnp.tanh(jh.reap(f)(variables, X)["pre"]), steps_by_hand(weights), 1e-5)
    out = jh.plant(f)({"pre": jh.at[0].set(X)}, variables, X)
    same(out, jnp.tanh(jnp.tanh(X) @ weights[1]), 1e-5)


def test_inside_a_module_a_harvest_works_and_a_tap_that_makes_variables_is_refused():
    class Outer(nn.Module):
        tapped: bool

        @nn.compact
        def __call__(self, x):
            layer = nn.Dense(2)
            f = jh.tap(layer) if self.tapped else lambda x: jh.sow(layer(x), "Dense_0")
            return jh.reap(jh.nest(f, scope="a"))(x)["a"]["Dense_0"]

    out, variables = Outer(False).init_with_output(KEY, X)
    same(out, X @ variables["params"]["Dense_0"]["kernel"])
    same(Outer(True).apply(variables, X), out)
    with refused("updates its own state", "jh.tap(model.apply)"):
        Outer(True).init(KEY, X)


@pytest.mark.slow
def test_a_bound_module_is_read_unless_it_would_be_left_with_tracers():
    model = nn.Sequential([nn.BatchNorm(False)])
    variables = model.init(KEY, X)
    with refused("updates its own state", "jh.tap(model.apply)"):
        jh.reap(jh.tap(model.bind(variables, mutable=True)))(X)
    bound = MLP().bind(MLP().init(KEY, X))
    same(jh.reap(jh.tap(bound, "MLP"))(X), {"MLP": bound(X)})


@pytest.mark.slow
def test_a_layers_input_is_not_its_mask_or_weight_and_its_output_not_what_it_sows():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            normed, mask = nn.LayerNorm(name="norm")(x), nn.make_causal_mask(x[..., 0])
            y = nn.MultiHeadAttention(1, name="attention")(normed, mask=mask)
            self.sow("intermediates", "size", y.mean())
            return y

    def f(variables, x):
        variables = jax.tree.map(lambda w: w.astype(jnp.bfloat16), variables)
        return Block().apply(variables, x, mutable="intermediates")

    (y, _), reaps = jh.call_and_reap(jh.tap(f, ["**", "**:in"]))(Block().init(KEY, X), X)
    same((reaps["Block"], reaps["Block/norm:in"]), (y, X))
    same(reaps["Block/attention:in"], reaps["Block/norm"])
