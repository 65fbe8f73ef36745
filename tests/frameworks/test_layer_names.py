"""What a layer's `:in` is, and that each call of a layer has its row, in every framework."""

import functools

import cloudpickle
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import ninjax as nj
import numpy as np
import pytest
from helpers import loop, normal, refused, same

import jaxharvest as jh

KEY, H, TABLE, IDS = jax.random.key(0), normal(2, 3), normal(2, 3, seed=1), jnp.array([2, 0])
NAMES = ("b0", "b1", "b2")


def step(name, h, table):
    """The middle layer returns its input."""
    return h if name == "b1" else jnp.tanh(table * h)


def chain(layers, h, table):
    table = 2 * table  # It is now the more recent of the first layer's two inputs.
    for layer in layers:
        h = layer(h, table)
    return h


class LinenBlock(nn.Module):
    def __call__(self, h, table):
        return step(self.name, h, table)


def in_linen(block=LinenBlock):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, h, table):
            return chain([block(name=name) for name in NAMES], h, table)

    return functools.partial(Net().apply, {})


def in_haiku():
    class Block(hk.Module):
        def __call__(self, h, table):
            return step(self.name, h, table)

    net = hk.transform(lambda *args: chain([Block(name) for name in NAMES], *args))
    return functools.partial(net.apply, {}, None)


def in_keras():
    class Block(keras.layers.Layer):
        def call(self, h, table):
            return step(self.name, h, table)

    return functools.partial(chain, [Block(name=name) for name in NAMES])


def in_ninjax():
    class Block(nj.Module):
        def __call__(self, h, table):
            return step(self.name, h, table)

    net = nj.pure(functools.partial(chain, [Block(name=name) for name in NAMES]))
    return lambda *args: net({}, *args)[1]


class EquinoxBlock(eqx.Module):
    name: str = eqx.field(static=True)

    def __call__(self, h, table):
        return step(self.name, h, table)


def in_equinox():
    layers = jh.add_scopes({name: EquinoxBlock(name) for name in NAMES})
    return functools.partial(chain, list(layers.values()))


MODELS = {
    "linen": in_linen,
    "nn.jit": lambda: in_linen(nn.jit(LinenBlock)),
    "nn.remat": lambda: in_linen(nn.remat(LinenBlock)),
    "haiku": in_haiku,
    "keras": in_keras,
    "ninjax": in_ninjax,
    "equinox": in_equinox,
}
FIRST = jnp.tanh(2 * TABLE * H)
ROWS = {
    "in": jnp.stack([H, FIRST, FIRST]),
    "out": jnp.stack([FIRST, FIRST, jnp.tanh(2 * TABLE * FIRST)]),
}
SCOPES = {"in": "**/b*:in", "out": "**/b*"}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", MODELS)
def test_each_layer_has_a_row_and_its_first_argument_is_its_input(name):
    f = jh.tap(MODELS[name](), SCOPES)
    same(jh.reap(f)(H, TABLE), ROWS)
    for site in SCOPES:
        out, reaps = jh.harvest(f)({site: jh.at[1].set(1.0)}, H, TABLE)
        same((out, reaps["in"][2]), (jnp.tanh(2 * TABLE), np.ones((2, 3))))


def summed(f):
    return lambda *args: f(*args).sum()


AROUND = {
    "NumPy": lambda f: lambda h, table: f(np.asarray(H), np.asarray(TABLE)),
    "closed over": lambda f: lambda h, table: f(H, table),
    "jit": jax.jit,
    "grad": lambda f: jax.grad(summed(f)),
    "grad of jit": lambda f: jax.grad(summed(jax.jit(f))),
    "grad of remat": lambda f: jax.grad(summed(jax.checkpoint(f))),
    "grad of scan": lambda f: jax.grad(lambda h, t: loop(lambda h: f(h, t), h, 1).sum()),
    "vmap of jit": lambda f: jax.vmap(jax.jit(f)),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("how", AROUND)
def test_whatever_is_around_the_layers(how):
    f = AROUND[how](in_linen())
    out, reaps = jh.call_and_reap(jh.tap(f, SCOPES))(H, TABLE)
    reaps = {k: v.swapaxes(0, 1) if "vmap" in how else v.reshape(3, 2, 3) for k, v in reaps.items()}
    same((out, reaps), (f(H, TABLE), ROWS))
    if "grad" not in how:
        planted = jh.plant(jh.tap(f, "Net/b0:in"))({"Net/b0:in": 0.0}, H, TABLE)
        same(planted, np.zeros((2, 3)))


def test_a_layer_that_returns_a_numpy_input_has_its_site():
    f = jh.tap(functools.partial(nn.Dropout(0.5, deterministic=True).apply, {}), "Dropout")
    x = np.array([1e9 + 1])
    out, reaps = jh.call_and_reap(f)(x)
    assert (type(out), out.tolist(), list(reaps)) == (np.ndarray, [1e9 + 1], ["Dropout"])
    same(jh.plant(f)({"Dropout": 2.0}, x), [2])


def test_a_wildcard_lists_no_idle_layer_but_a_plant_reaches_it():
    f = jax.jit(jh.tap(in_linen(), "Net/*"))
    assert list(jh.reap(f)(H, TABLE)) == ["Net/b0", "Net/b2"]
    same(jh.plant(f)({"Net/b2": 0.0}, H, TABLE), np.zeros((2, 3)))
    for name, doublings in (("Net/b1", 1), ("Net/*", 2)):
        out = jh.plant(f)({name: lambda h: 2 * h}, H, TABLE)
        same(out, doublings * jnp.tanh(2 * TABLE * 2**doublings * FIRST))


@pytest.mark.slow
def test_other_interpreters_inside_the_tap_see_layers_as_they_do_outside():
    from jax.experimental import jet

    layers = nn.Sequential([nn.Dropout(0.5, deterministic=True), jnp.sinh])
    net = jax.vmap(functools.partial(layers.apply, {}))
    for f in (jh.inverse(net), lambda h: jet.jet(net, (h,), ((h,),))[1][0]):
        tapped = jh.tap(lambda h, f=f: f(jax.named_call(jnp.sin, name="s")(h)), ["s", "s:in"])
        same(jh.call_and_reap(tapped)(H)[0], f(jnp.sin(H)))


@pytest.mark.slow
def test_the_input_of_an_embedding_is_its_integers():
    linen, of_keras = nn.Embed(3, 2), keras.layers.Embedding(3, 2)
    of_keras.build()
    of_equinox = eqx.nn.Embedding(3, 2, key=KEY)
    for f in (functools.partial(linen.apply, linen.init(KEY, IDS)), of_keras, jax.vmap(of_equinox)):
        tapped = jh.tap(f, {"ids": "*:in"})
        for ids in (IDS, np.asarray(IDS)):
            assert jh.reap(tapped)(ids)["ids"].ravel().tolist() == [2, 0]
            same(jh.plant(tapped)({"ids": 1}, ids), f(jnp.array([1, 1])))


def test_the_layers_of_a_scan_have_their_inputs():
    class Step(nn.Module):
        def __call__(self, h, table):
            return jnp.tanh(table * h), None

    f = jh.tap(nn.scan(Step, in_axes=nn.broadcast, length=2)().apply, {"in": "**/Step:in"})
    same(jh.reap(f)({}, H, 2 * TABLE), {"in": ROWS["in"][:2]})


def test_keywords_count_in_the_order_of_the_signature_and_arrays_before_trees():
    class Cell(nn.Module):
        def __call__(self, state, x, mask=None):
            return state[0] + x * mask

    def read(*args, **kwargs):
        return jh.reap(jh.tap(Cell().apply, "Cell:in"))({}, *args, **kwargs)["Cell:in"]

    same(read((TABLE,), H, mask=IDS[0]), H)
    same(read([1.0], mask=TABLE, x=H), H)
    same(read([1.0], x=H, mask=TABLE), H)


@pytest.mark.sample(1)
@pytest.mark.parametrize("decorates", [False, True])
def test_instances_of_nn_jit_have_their_own_names(decorates):
    class Layer(nn.Module):
        @(nn.jit if decorates else lambda f: f)
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3, use_bias=False)(x)

    kind = Layer if decorates else nn.jit(Layer)

    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            return kind(name="j2")(kind(name="j1")(x))

    variables = Twice().init(KEY, H)
    first, second = jax.tree.leaves(variables)
    f = jh.tap(Twice().apply, "**/Dense_0")
    expected = {"Twice/j1/Dense_0": H @ first, "Twice/j2/Dense_0": H @ first @ second}
    same(jh.reap(f)(variables, H), expected, 1e-5)
    same(jh.plant(f)({"Twice/j1/Dense_0": TABLE}, variables, H), TABLE @ second, 1e-5)


@pytest.mark.slow
def test_a_tapped_model_keeps_its_scopes_through_cloudpickle():
    model = jh.add_scopes(eqx.nn.MLP(3, 2, 4, 1, activation=lambda x: x * x, key=KEY))
    f = jh.tap(model)
    copy = cloudpickle.loads(cloudpickle.dumps(f))
    assert list(jh.reap(copy)(H[0])) == ["layers/0", "layers/1"]
    same(jh.reap(copy)(H[0]), jh.reap(f)(H[0]))


def returning(second):
    class Block(nn.Module):
        def __call__(self, h):
            return (h := jnp.tanh(h)), second(h)

    return lambda h: sum(x.sum() for x in Block().apply({}, h))


@pytest.mark.parametrize("second", [jnp.sum, lambda h: h.var(0), lambda h: h > 0])
def test_a_loss_or_a_mask_that_a_layer_also_returns_is_not_its_output(second):
    f = jh.tap(returning(second), "Block")
    same(jh.reap(f)(H), {"Block": jnp.tanh(H)})
    same(jh.plant(f)({"Block": 0.0}, H), second(jnp.tanh(H)).sum())


def test_two_results_that_could_each_be_the_output():
    f = returning(jnp.exp)
    for call in (jh.reap(jh.tap(f, "Block")), lambda h: jh.plant(jh.tap(f))({"Block": 0.0}, h)):
        with refused("'Block'", "returns several arrays", ":out0"):
            call(H)
    same(jh.reap(jh.tap(f, "Block:out0"))(H), {"Block:out0": jnp.tanh(H)})
    same(jh.reap(jh.tap(f))(H), {"Block": jnp.exp(jnp.tanh(H))})


def applied(layer):
    class Block(nn.Module):
        def __call__(self, h):
            return layer(h)

    return lambda h: sum(x.sum() for x in jax.tree.leaves(Block().apply({}, h)))


@pytest.mark.parametrize(
    "pack",
    [lambda h, loss: {"out": h, "loss": loss}, lambda *both: [both]],
)
def test_a_loss_is_not_the_output_in_any_container(pack):
    f = jh.tap(applied(lambda h: pack(h := jnp.tanh(h), h.sum())), "Block")
    same(jh.reap(f)(H), {"Block": jnp.tanh(H)})
    same(jh.plant(f)({"Block": 0.0}, H), jnp.tanh(H).sum())


@pytest.mark.parametrize(
    "layer", [lambda h: (h, h.sum()), lambda h: dict(mask=h > 0, out=3 * h, loss=h.sum())]
)
def test_a_loss_beside_no_clear_output_is_not_planted(layer):
    with refused("'Block'", "unclear which is its output"):
        jh.plant(jh.tap(applied(layer)))({"Block": 0.0}, H)
