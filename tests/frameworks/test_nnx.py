"""Flax NNX: scopes, and state that is kept or refused."""

import concurrent.futures
import functools
import types

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import compilations, import_nnx, refused, same
from layers import X, check_inner_layer, holds_no_tracer, steps_by_hand

import jaxharvest as jh

nnx = import_nnx()


class MLP(nnx.Module):
    def __init__(self, rngs):
        first = nnx.Linear(3, 5, bias_init=nnx.initializers.normal(1), rngs=rngs)
        self.body = nnx.Sequential(first, jnp.tanh, nnx.Linear(5, 2, rngs=rngs))

    def __call__(self, x):
        return self.body(x)


class Noisy(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(jh.sow(self.norm(self.linear(x)), "sown"))

    def loss(self, x):
        return (self(x) ** 2).sum()


def arrays(model):
    is_key = lambda x: jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return tuple(jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(model))


def test_an_inner_layer():
    model = jh.add_scopes(MLP(nnx.Rngs(0)))
    first, second = ((p.kernel[...], p.bias[...]) for p in model.body.layers[::2])
    check_inner_layer(model, (X,), "body/layers/0", first, second)
    check_inner_layer(lambda m, x: m(x), (model, X), "body/layers/0", first, second)


def test_a_scoped_model_is_equal_and_the_original_untouched():
    original = Noisy()
    model = jh.add_scopes(original)
    assert isinstance(model, Noisy)
    assert isinstance(model.norm, nnx.BatchNorm)
    assert type(original.norm) is nnx.BatchNorm
    assert repr(model) == repr(original)
    same(model(X), original(X))
    same(arrays(model), arrays(original))
    nnx.update(model, nnx.state(Noisy()))
    model.eval()
    assert list(jh.sites(jh.tap(jh.add_scopes(model)))(X)) == ["linear", "norm", "sown"]

    step = nnx.jit(lambda m: m(X))
    step(jh.add_scopes(original))
    with compilations() as events:
        step(jh.add_scopes(original))
    assert not events


def test_shared_modules_and_variables_stay_shared():
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.a = nnx.Sequential(nnx.Linear(3, 3, use_bias=False, rngs=rngs), jnp.tanh)
            self.b = nnx.Sequential(self.a.layers[0], jnp.tanh)
            self.c = nnx.Linear(3, 3, use_bias=False, rngs=rngs)
            self.c.kernel = self.a.layers[0].kernel

        def __call__(self, x):
            return jnp.tanh(self.c(nnx.jit(lambda m, x: m(x))(self.b, self.a(x))))

    model = jh.add_scopes(Tied(nnx.Rngs(0)))
    assert model.a.layers[0] is model.b.layers[0]
    assert model.c.kernel is model.a.layers[0].kernel
    reaps, rows = jh.reap(jh.tap(model))(X), steps_by_hand([model.c.kernel[...]] * 2)
    assert list(reaps) == ["a/layers/0", "a", "b", "c"]
    same((jnp.tanh(reaps["a/layers/0"]), reaps["b"]), (rows, rows[1]), 1e-5)


def test_paths_are_those_of_attributes_however_a_module_is_called():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(7, 3, rngs=rngs)
            self.parts = nnx.Dict(mlp=MLP(rngs))

        def __call__(self, tokens):
            x = self.embed(tokens)
            return self.parts["mlp"].body.layers[0](x), self.embed.attend(x)

    sites = jh.sites(jh.tap(jh.add_scopes(Net(nnx.Rngs(0)))))(jnp.arange(2))
    shapes = {name: site.spec.shape for name, site in sites.items()}
    assert shapes == {"embed": (2, 3), "parts/mlp/body/layers/0": (2, 5), "embed.attend": (2, 7)}


GLOBAL = types.SimpleNamespace()


def call_global(x):
    return GLOBAL.model(x)


def call(model, x):
    return model(x)


def through_global(harvest, model):
    GLOBAL.model = model
    return harvest(call_global)(X)


WAYS = {
    "itself": lambda harvest, model: harvest(model)(X),
    "method": lambda harvest, model: harvest(model.__call__)(X),
    "partial": lambda harvest, model: harvest(functools.partial(call, model))(X),
    "closure": lambda harvest, model: harvest(lambda x: model(x))(X),
    "global": through_global,
    "argument": lambda harvest, model: harvest(call)(model, X),
    "keyword": lambda harvest, model: harvest(call)(x=X, model=model),
    "nnx.jit inside": lambda harvest, model: harvest(nnx.jit(call))(model, X),
    "nnx.remat inside": lambda harvest, model: harvest(nnx.remat(call))(model, X),
    "nnx.jit around": lambda harvest, model: nnx.jit(harvest(call))(model, X),
}
HARVESTS = {"sow": jh.call_and_reap, "tap": lambda f: jh.call_and_reap(jh.tap(f))}


@pytest.mark.parametrize("harvest", HARVESTS)
@pytest.mark.parametrize("way", WAYS)
def test_updates_are_kept(way, harvest):
    model, twin = jh.add_scopes(Noisy()), Noisy()
    for _ in range(2):
        normed = nnx.clone(twin).norm(twin.linear(X))
        out, reaps = WAYS[way](HARVESTS[harvest], model)
        same((out, reaps["sown"], reaps.get("norm", normed)), (twin(X), normed, normed), 1e-5)
        same(arrays(model), arrays(twin), 1e-5)
    same(model(X), twin(X), 1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jh.tap])
def test_reap_grads_keeps_updates_and_sites_makes_none(wrap):
    model, twin = jh.add_scopes(Noisy()), Noisy()
    assert jh.sites(wrap(model))(X)["sown"].spec.shape == X.shape
    assert jh.sites(wrap(call))(model, X)["sown"].spec.shape == X.shape
    loss, _, grads = jh.reap_grads(wrap(model.loss))(X)
    out = twin(X)
    same((loss, grads["sown"]), ((out**2).sum(), 4 * out), 1e-5)
    same(arrays(model), arrays(twin), 1e-5)


def test_a_model_in_argnums_keeps_its_updates():
    model, twin = (nnx.BatchNorm(3, rngs=nnx.Rngs(0)) for _ in range(2))
    *_, grads = jh.reap_grads(lambda m: jh.sow(m(X), "y").sum(), argnums=0)(model)
    twin(X)
    same((grads.bias[...], arrays(model)), ([4, 4, 4], arrays(twin)))


def test_a_plant_reaches_the_statistics():
    model = jh.add_scopes(Noisy())
    jh.plant(jh.tap(model))({"linear": 100.0}, X)
    same(model.norm.mean[...], [1, 1, 1], 1e-5)


def test_new_attributes_and_python_values_are_kept():
    class Counting(nnx.Module):
        def __init__(self):
            self.linear, self.calls, self.old = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), 0, 0

        def __call__(self, x):
            self.calls += 1
            del self.old
            self.y = nnx.Intermediate(y := self.linear(x))
            return y, self

    model = jh.add_scopes(Counting())
    jh.sites(jh.tap(model))(X)
    assert (model.calls, hasattr(model, "y")) == (0, False)
    (y, returned), _ = jh.call_and_reap(jh.tap(model))(X)
    assert (returned is model, model.calls, hasattr(model, "old")) == (True, 1, False)
    same(jax.tree.leaves(nnx.pop(model, nnx.Intermediate))[0], y)


@pytest.mark.parametrize("harvest", HARVESTS)
@pytest.mark.parametrize(
    "run",
    [
        lambda harvest, model: jax.jit(harvest(model))(X),
        lambda harvest, model: jax.jit(harvest(call))(model, X),
        lambda harvest, model: harvest(jax.jit(lambda x: model(x)))(X),
        lambda harvest, model: harvest(lambda x: jax.lax.map(lambda x: model(x), x))(X[None]),
    ],
)
def test_an_update_that_jax_would_lose_is_refused(run, harvest):
    model = jh.add_scopes(Noisy())
    with refused("updates its own state", __file__, "nnx.jit(", "nnx.split", "nnx.update"):
        run(HARVESTS[harvest], model)
    same(model(X), Noisy()(X))
    assert holds_no_tracer(model)


def test_the_forms_that_the_refusal_shows_work():
    model, twin = jh.add_scopes(Noisy()), Noisy()
    graph, state = nnx.split(model)

    def pure(state, x):
        model = nnx.merge(graph, state, copy=True)
        return model(x), nnx.state(model)

    (out, state), _ = jax.jit(jh.call_and_reap(jh.tap(pure)))(state, X)
    nnx.update(model, state)
    same((out, arrays(model)), (twin(X), arrays(twin)), 1e-5)
    (out, model), _ = jax.jit(jh.call_and_reap(jh.tap(lambda m, x: (m(x), m))))(model, X)
    same((out, arrays(model)), (twin(X), arrays(twin)), 1e-5)


def test_an_exception_leaves_the_model_usable():
    model = jh.add_scopes(Noisy())
    with pytest.raises(ZeroDivisionError):
        jh.reap(jh.tap(lambda x: model(x) + 1 / 0))(X)
    same(model(X), Noisy()(X))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 3, use_bias=False, rngs=rngs)
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return jh.sow(jnp.tanh(self.linear(x)), "h", mode="append")


class Stack(nnx.Module):
    def __init__(self):
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), 3)
        )

    def __call__(self, x):
        return nnx.scan(call, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.blocks, x)

    def ensemble(self, x):
        return nnx.vmap(call, in_axes=(0, None))(self.blocks, x)


def test_scan_and_vmap():
    model = jh.add_scopes(Stack())
    weights = model.blocks.linear.kernel[...]
    rows = steps_by_hand(weights)
    same(jh.reap(model)(X), {"h": rows}, 1e-5)
    same(jh.reap(jh.tap(model, "blocks"))(X), {"h": rows, "blocks": rows}, 1e-5)
    out = jh.plant(jh.tap(model))({"blocks": jh.at[1].set(X)}, X)
    same(out, jnp.tanh(X @ weights[2]), 1e-5)
    reaps, each = jh.reap(jh.tap(model.ensemble, "blocks"))(X), jnp.tanh(X @ weights)
    same(reaps, {"h": each[:, None], "blocks": each}, 1e-5)
    same(model.blocks.calls[...], [4, 4, 4])


def test_threads_may_read_one_model():
    model = jh.add_scopes(Noisy())
    model.eval()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for reaps in pool.map(jh.reap(jh.tap(model)), [X] * 12):
            same(reaps["linear"], model.linear(X))
    model.train()
    same(model(X), Noisy()(X))


@pytest.mark.parametrize("container", [nnx.Dict, nnx.data])
def test_a_scoped_model_keeps_the_order_of_its_dicts(container):
    class Ordered(nnx.Module):
        def __init__(self, rngs):
            self.layers = container({name: nnx.Linear(3, 3, rngs=rngs) for name in "zam"})

        def __call__(self, x):
            return functools.reduce(lambda x, layer: layer(x), self.layers.values(), x)

    original = Ordered(nnx.Rngs(0))
    out, reaps = jh.call_and_reap(jh.tap(jh.add_scopes(original)))(X)
    same(out, original(X))
    assert list(reaps) == [f"layers/{name}" for name in original.layers]


def test_a_module_that_is_no_pytree_stays_none():
    class Opaque(nnx.Module, pytree=False):
        def __init__(self, inner):
            self.inner = [inner]

        def __call__(self, x):
            return self.inner[0](x)

    model, twin = jh.add_scopes(Opaque(Opaque(Noisy()))), Noisy()
    assert jax.tree.leaves(model.inner) == model.inner
    out, reaps = jh.call_and_reap(jh.tap(call, "inner/0/inner/0/drop"))(model, X)
    same((out, reaps["inner/0/inner/0/drop"]), (twin(X),) * 2, 1e-5)
    same(model(X), twin(X), 1e-5)


def test_a_method_takes_scopes_too():
    assert "norm" in jh.sites(jh.tap(jh.add_scopes(Noisy().loss)))(X)


def test_a_layers_site_is_its_result_and_plain_containers_are_kept():
    class Tracking(nnx.Module):
        def __init__(self):
            self.mean, self.log, self.last = nnx.BatchStat(jnp.zeros(())), [], {}

        def __call__(self, x):
            self.last["y"] = y = 2 * x
            self.mean[...] = y.mean()
            self.log.append(self.mean[...])
            return y

    model = jh.add_scopes(nnx.Sequential(Tracking()))
    jh.sites(jh.tap(model))(X)
    same(jh.reap(jh.tap(model))(X), {"layers/0": 2 * X})
    jh.reap_grads(lambda x: jh.sow(model(x), "y").sum())(-X)
    (layer,) = model.layers
    same((layer.last, tuple(layer.log)), ({"y": -2 * X}, (2 * X.mean(), -2 * X.mean())))


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_an_optimisers_state_is_kept(wrap):
    def step(model, optimiser):
        optimiser.update(model, nnx.grad(lambda model: model.loss(X))(model))

    ours, theirs = (
        (model, nnx.Optimizer(model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param))
        for model in (jh.add_scopes(Noisy()), Noisy())
    )
    for _ in range(2):
        expected = theirs[0].linear(X)
        step(*theirs)
        same(wrap(jh.reap(jh.tap(step, "linear")))(*ours)["linear"], expected, 1e-5)
    same(arrays(ours), arrays(theirs), 1e-5)


def test_a_model_with_keys_in_argnums_is_refused_with_the_leaf_and_the_cure():
    with refused("only floats", ".drop.rngs.count", "nnx.split(model, nnx.Param, ...)"):
        jh.reap_grads(lambda model: model.loss(X), argnums=0)(Noisy())


@pytest.mark.parametrize(
    "use",
    [
        lambda model, h: model.drop(h),
        lambda model, h: h - model.norm.mean[...],
        lambda model, h: jnp.subtract(h, model.norm.mean),
        lambda model, h: model.norm.mean.set_raw_value(h[0]) or h,
    ],
)
def test_a_plant_that_uses_a_variable_with_a_pending_update_is_refused(use):
    model = jh.add_scopes(Noisy())
    with refused("a plant uses a variable that the tapped function updates"):
        jh.plant(jh.tap(model))({"norm": functools.partial(use, model)}, X)
    same(arrays(model), arrays(Noisy()))
    _, reaps = jh.harvest(jh.tap(model))({"norm": lambda _: model.linear(X)}, X)
    same(reaps["norm"], reaps["linear"])


def test_a_layer_that_joins_after_add_scopes_is_never_missed():
    layers = [nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in range(4)]
    model, x = jh.add_scopes(nnx.Sequential(*layers[:2])), jnp.ones(2)
    model.probe = layers[3]
    assert len(jh.reap(jh.tap(model, {"h": "layers/*"}))(x)["h"]) == 2
    model.layers.append(layers[2])
    with pytest.raises(jh.HarvestError, match=r"'layers/2'.*add_scopes.*again"):
        jh.reap(jh.tap(lambda x: model(x), {"h": "layers/*"}))(x)
    assert len(jh.reap(jh.tap(jh.add_scopes(model), {"h": "layers/*"}))(x)["h"]) == 3
