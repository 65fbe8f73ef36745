"""Ninjax."""

import jax
import jax.numpy as jnp
import ninjax as nj
import pytest
from helpers import refused, same
from layers import X, check_inner_layer, steps_by_hand

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)


class Linear(nj.Module):
    def __init__(self, size):
        self.size = size

    def __call__(self, x):
        w = self.value("w", lambda: jax.random.normal(nj.seed(), (x.shape[-1], self.size)))
        return x @ w + self.value("b", lambda: jax.random.normal(nj.seed(), (self.size,)))


class MLP(nj.Module):
    def __call__(self, x):
        return self.sub("second", Linear, 2)(jnp.tanh(self.sub("first", Linear, 5)(x)))


class Recurrent(nj.Module):
    def __call__(self, x):
        def step(h, _):
            self.write("steps", self.value("steps", jnp.zeros, ()) + 1)
            return jh.sow(jnp.tanh(self.sub("cell", Linear, 3)(h)), "h", mode="append"), ()

        return nj.scan(step, x, jnp.arange(3))[0]


@pytest.mark.slow
def test_an_inner_layer():
    model = MLP(name="mlp")
    state = nj.init(model)({}, X, seed=0)
    first, second = ((state[f"mlp/{n}/w"], state[f"mlp/{n}/b"]) for n in ("first", "second"))
    check_inner_layer(lambda s, x: nj.pure(model)(s, x)[1], (state, X), "mlp/first", first, second)


@pytest.mark.slow
def test_scan_runs_each_step_once_and_keeps_its_state():
    model = Recurrent(name="rnn")
    state, f = nj.init(model)({}, X, seed=0), nj.pure(model)
    w, b = state["rnn/cell/w"], state["rnn/cell/b"]
    rows = steps_by_hand([w] * 3, [b] * 3)
    same(jh.reap(f)(state, X), {"h": rows}, 1e-5)
    (new, _), reaps = jh.call_and_reap(jh.tap(f, {"pre": "**/cell"}))(state, X)
    same((new["rnn/steps"], jnp.tanh(reaps["pre"]), reaps["h"]), (3, rows, rows), 1e-5)
    assert not any("prerun" in name for name in jh.sites(jh.tap(f))(state, X))
    _, out = jh.plant(jh.tap(f, {"pre": "**/cell"}))({"pre": jh.at[1].set(X)}, state, X)
    same(out, jnp.tanh(jnp.tanh(X) @ w + b), 1e-5)


def test_grad_runs_a_site_once():
    model = Linear(2, name="linear")

    def train(x):
        return nj.grad(lambda x: jh.sow(model(x), "y").sum(), [model])(x)

    state = nj.init(train)({}, X, seed=0)
    y = X @ state["linear/w"] + state["linear/b"]
    same(jh.reap(jh.tap(nj.pure(train), {"out": "**/linear"}))(state, X), {"y": y, "out": y[None]})


@pytest.mark.slow
def test_a_tap_inside_the_pure_function_works_or_is_refused():
    linear, rnn = Linear(2, name="linear"), Recurrent(name="rnn")
    state = nj.init(lambda x: (linear(x), rnn(x)))({}, X, seed=0)
    _, reaps = nj.pure(jh.reap(jh.tap(linear)))(state, X)
    same(reaps, {"linear": X @ state["linear/w"] + state["linear/b"]})
    with refused("inside `nj.pure`", "jh.tap(nj.pure(f))"):
        nj.pure(jh.reap(jh.tap(rnn)))(state, X)
