"""A layer's arguments are sites, by position and by name, in every framework."""

import dataclasses
import functools
import operator

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import ninjax as nj
import numpy as np
import pytest
from helpers import loop, refused, same

import jaxharvest as jh

H = jnp.array([1.0, 2.0])


def mix(self, query, value, rope=None, **kwargs):
    cos, sin = rope or (1, 0)
    return 10 * query + value * cos + sin + kwargs.get("shift", 0)


def both(first, second, h):
    """One call is by position and one by keyword. Each gets `h` four times, so both give 13 h."""
    one = jnp.ones(2)
    return first(h, h, (one, h), shift=h) + second(h, shift=h, rope=(one, h), value=h)


def layer(base, method="__call__", call=mix):
    return type(base)("Mix", (base,), {method: call})


def in_linen(wrap=lambda kind: kind):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, h):
            return both(*(wrap(layer(nn.Module))(name=name) for name in ("m0", "m1")), h)

    return functools.partial(Net().apply, {})


def in_haiku():
    net = hk.transform(lambda h: both(*map(layer(hk.Module), ("m0", "m1")), h))
    return functools.partial(net.apply, {}, None)


def in_keras():
    kind = layer(keras.layers.Layer, "call")
    layers = [kind(name=name) for name in ("m0", "m1")]
    both(*layers, H)  # Builds them.
    return functools.partial(both, *layers)


def in_ninjax():
    net = nj.pure(functools.partial(both, *(layer(nj.Module)(name=n) for n in ("m0", "m1"))))
    return lambda h: net({}, h)[1]


def with_scopes(base, call=mix):
    kind = layer(base, call=call)
    return jh.add_scopes({"m0": kind(), "m1": kind()}).values()


def in_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    return functools.partial(both, *with_scopes(nnx.Module))


MODELS = {
    "linen": in_linen,
    "nn.jit": lambda: in_linen(nn.jit),
    "nn.remat": lambda: in_linen(nn.remat),
    "haiku": in_haiku,
    "keras": in_keras,
    "ninjax": in_ninjax,
    "nnx": in_nnx,
    "equinox": lambda: functools.partial(both, *with_scopes(eqx.Module)),
}
NAMES = {key: f"**/m*:{key}" for key in ("arg0", "query", "arg1", "value", "arg2", "rope", "shift")}
TWICE, ROPE = jnp.stack([H, H]), (np.ones((2, 2)), jnp.stack([H, H]))
ROWS = {**dict.fromkeys(NAMES, TWICE), "arg2": ROPE, "rope": ROPE}


def check(model, h=H):
    f = jh.tap(model, NAMES)
    same(jh.call_and_reap(f)(h), (26 * H, ROWS))
    same(jh.plant(f)({"query": jh.at[0].set(0.0)}, h), 16 * H)
    same(jh.plant(f)({"arg1": jh.at[1].set(0.0), "shift": 0.0}, h), 23 * H)
    same(jh.plant(f)({"rope": lambda rope: (3 * rope[0], rope[1])}, h), 30 * H)
    grads = jh.reap_grads(lambda h: f(h).sum())(h)[2]
    ones = np.ones((2, 2))
    same((grads["arg0"], grads["value"], grads["rope"]), (10 * ones, ones, (TWICE, ones)))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", MODELS)
def test_an_argument_has_its_position_and_its_name_however_it_was_passed(name):
    check(MODELS[name]())


def with_rule(f):
    (g := jax.custom_vjp(f)).defvjp(lambda h: (f(h), None), lambda _, ct: (26 * ct,))
    return g


AROUND = {
    "NumPy": lambda f: lambda h: f(np.asarray(H)),
    "closed over": lambda f: lambda h: f(H),
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("how", AROUND)
def test_whatever_is_around_the_layers(how):
    check(AROUND[how](MODELS["equinox"]()))


def test_numpy_arguments_of_the_tapped_function():
    check(MODELS["equinox"](), np.asarray(H))


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("around", "outside"),
    [
        (lambda f: jax.grad(lambda h: jax.jit(f)(h).sum()), None),
        (lambda f: lambda h: loop(f, h, 1), None),
        (lambda f: lambda h: jax.vmap(f)(h[None]), None),
        (
            lambda f: jh.tap(f, "m0", tag="other"),
            lambda f: lambda h: jh.call_and_reap(f, tag="other")(h)[0],
        ),
        (with_rule, lambda f: jax.grad(lambda h: f(h).sum())),
    ],
)
def test_transformations_keep_the_arguments(around, outside):
    f = jh.tap(around(MODELS["equinox"]()), NAMES)
    reaps = jh.reap(outside(f) if outside else f)(H)
    same(jax.tree.map(jnp.squeeze, reaps), ROWS)


def layers(call):
    return with_scopes(eqx.Module, call)


def test_a_plant_misses_the_same_array_in_a_closure():
    def f(h):
        m0, m1 = layers(lambda self, x: x + h)
        return m0(h) + m1(h)

    same(jh.plant(jh.tap(f, "m0:x"))({"m0:x": 0.0}, H), 3 * H)


def test_integers_and_numbers():
    m0, m1 = layers(lambda self, table, ids, scale=2: scale * table[ids])
    f = jh.tap(
        lambda h: m0(h, jnp.array([0]))[0] + m1(h, np.array([0]), 5)[0],
        {"ids": "*:ids", "scale": "*:scale"},
    )
    same(jh.call_and_reap(f)(H), (7, {"ids": [[0], [0]], "scale": [2, 5]}))
    same(jh.plant(f)({"ids": 1}, H), 14)
    with refused("'scale'", "Python number"):
        jh.plant(f)({"scale": 1}, H)


def test_what_is_no_array_in_a_pytree_is_none():
    m0, _ = layers(lambda self, d: d["x"] * d["n"] if d["mode"] == "on" else None)
    f = jh.tap(lambda h: m0({"x": h, "n": 3, "mode": "on", "none": None}), "m0:d")
    reaped = jh.reap(f)(H)["m0:d"]
    same(reaped, {"x": H, "n": None, "mode": None, "none": None})
    same(jh.plant(f)({"m0:d": {**reaped, "x": 2 * H}}, H), 6 * H)


def test_what_a_layer_writes_to_its_argument_is_kept():
    def update(self, cache):
        cache["keys"].append(2 * cache["keys"][-1])
        cache["calls"] += 1

    def f(h):
        cache = {"keys": [h], "calls": 0}
        for one in layers(update):
            one(cache)
        return cache

    tapped = jh.tap(f, "m1:cache")
    same(jh.call_and_reap(tapped)(H)[0], {"keys": [H, 2 * H, 4 * H], "calls": 2})
    planted = jh.plant(tapped)({"m1:cache": lambda c: jax.tree.map(operator.neg, c)}, H)
    same(planted["keys"], [H, 2 * H, -4 * H])


@pytest.mark.parametrize("frozen", [True, False])
def test_an_object_that_may_change_is_only_read(frozen):
    kind = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Box", ["x"], frozen=frozen))
    m0, _ = layers(lambda self, box: 2 * box.x)
    f = jh.tap(lambda h: m0(kind(h)), "m0:box")
    same(jh.reap(f)(H)["m0:box"].x, H)
    plant = functools.partial(jh.plant(f), {"m0:box": kind(-H)}, H)
    if frozen:
        same(plant(), -2 * H)
    else:
        with refused("'m0:box'", "may update"):
            plant()


@pytest.mark.parametrize(
    ("key", "message"),
    [("rope", "'rope' of 'm1' is None"), ("shift", "'m1' has no argument 'shift', but only query")],
)
def test_an_argument_that_some_layers_lack_shifts_no_row(key, message):
    m0, m1 = layers(mix)

    def f(h):
        return m1(h, h) + m0(h, h, (h, h), shift=h)

    with refused("'rows'", __file__, message):
        jh.reap(jh.tap(f, {"rows": f"m*:{key}"}))(H)
    assert list(jh.reap(jh.tap(f, f"m*:{key}"))(H)) == [f"m0:{key}"]
    for scopes in (f"m1:{key}", {"rows": f"m1:{key}"}):
        with refused(message):
            jh.reap(jh.tap(f, scopes))(H)


def test_other_mistakes_are_explained():
    f = MODELS["equinox"]()
    with refused("closest are 'm0:value'"):
        jh.reap(jh.tap(f, {"v": "m0:valeu"}))(H)
    with refused("'s' is a bare `named_scope`", ":in0"):
        jh.reap(jh.tap(jax.named_call(jnp.sin, name="s"), "s:arg0"))(H)
    with refused("the tapped function itself is none"):
        jh.reap(jh.tap(f, ":arg0"))(H)


def test_a_keyword_that_is_also_another_suffix():
    m0, _ = layers(lambda self, x, max, out0, neg=True: -jnp.maximum(x, max) + out0)

    def read(scopes):
        return jh.reap(jh.tap(lambda h: m0(h, 3 - h, 0 * h), scopes))(H)

    with refused("'m0:max'", "`:max=`", "`:max#0`"):
        read("m0:max")
    rows = {"m0:max=": [2, 1], "m0:max#0": [2, 2], "m0:out0": [-2, -2], "m0:out0=": [0, 0]}
    same(read([*rows, "m0:neg"]), {**rows, "m0:neg": [-2, -2]})


def test_other_names_do_not_change():
    m0, m1 = layers(lambda self, x, y: x if y is None else jnp.sin(y) * x)

    def read(*more):
        return jh.reap(jh.tap(lambda h: m1(m0(h, 2 * h), None), ["**", "**:*", *more]))(H)

    plain, reaps = read(), read("**:arg*")
    assert reaps.keys() - plain.keys() == {"m0:arg0", "m0:arg1", "m1:arg0"}
    same({name: reaps[name] for name in plain}, plain)


def test_with_numbers_sweeps_and_cuts():
    m0, _ = layers(mix)
    f = jh.tap(lambda h: m0(m0(h, h), value=h).sum(), "m0#1:value")
    same(jh.sweep(f, "m0#1:value", axes=0, value=0.0)(H), [332, 331])
    value, resume = jh.cut(f, "m0#1:value")(H)
    same((value, resume(0 * H)), (H, 330))
