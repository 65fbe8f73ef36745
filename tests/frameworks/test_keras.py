"""Keras 3 on the JAX backend: nested models, `keras.ops`, and state that is kept or refused."""

import functools

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import refused, same
from keras import layers, ops
from layers import X, check_inner_layer, holds_no_tracer

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)


class Sow(layers.Layer):
    def call(self, x):
        return jh.sow(x, "sown")


def noisy(built=True):
    keras.utils.set_random_seed(0)
    parts = [layers.Dense(3, name="dense"), layers.BatchNormalization(name="norm"), Sow()]
    inner = keras.Sequential(parts, name="inner")
    model = keras.Sequential([inner, layers.Dropout(0.5, seed=1, name="drop")], name="net")
    if built:
        model.build(X.shape)
    return model


def values(model):
    return tuple(variable.value for variable in model.variables)


@pytest.mark.slow
def test_an_inner_layer_of_a_nested_model():
    hidden = layers.Dense(5, bias_initializer="random_normal", name="hidden")
    inner = keras.Sequential([hidden, layers.Activation("tanh")], name="inner")
    x, last = keras.Input((3,)), layers.Dense(2)
    model = keras.Model(x, last(inner(x)), name="net")
    check_inner_layer(model, (X,), "net/inner/hidden", hidden.get_weights(), last.get_weights())
    args = ([v.value for v in model.trainable_variables], [], X)
    stateless = lambda *args: model.stateless_call(*args)[0]  # noqa: E731
    check_inner_layer(stateless, args, "inner/hidden", hidden.get_weights(), last.get_weights())
    assert jh.add_scopes(model) is model

    read = jh.reap(jh.tap(model, "**/hidden"))
    read(X)
    hidden.set_weights([np.zeros((3, 5)), np.ones(5)])
    same(read(np.asarray(X, np.float64)), {"net/inner/hidden": np.ones((4, 5))})


HARVESTS = {"sow": jh.call_and_reap, "tap": lambda f: jh.call_and_reap(jh.tap(f))}


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("harvest", HARVESTS)
def test_training_keeps_its_updates(harvest, built):
    twin = noisy()
    model = noisy(built)
    for _ in range(2):
        out, reaps = HARVESTS[harvest](lambda x: model(x, training=True))(X)
        same((out, values(model)), (twin(X, training=True), values(twin)), 1e-5)
        same(reaps.get("net/inner/norm", reaps["sown"]) * 2 * (out != 0), out, 1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jh.tap])
def test_reap_grads_keeps_updates_and_sites_makes_none(wrap):
    twin = noisy()
    model = noisy(built=False)
    assert jh.sites(wrap(model))(X, training=True)["sown"].spec.shape == X.shape
    same(values(model), values(twin))
    _, _, grads = jh.reap_grads(wrap(lambda x: (model(x, training=True) ** 2).sum()))(X)
    same((grads["sown"], values(model)), (4 * twin(X, training=True), values(twin)), 1e-5)


@pytest.mark.parametrize("harvest", HARVESTS)
@pytest.mark.parametrize(
    "run",
    [
        lambda harvest, f: jax.jit(harvest(f))(X),
        lambda harvest, f: jax.vmap(harvest(f))(X[None]),
        lambda harvest, f: harvest(jax.jit(f))(X),
        lambda harvest, f: harvest(keras.remat(f))(X),
        lambda harvest, f: harvest(lambda x: ops.cond(x[0, 0] < 9, lambda: f(x), lambda: x))(X),
        lambda harvest, f: harvest(lambda x: ops.scan(lambda h, _: (f(h), None), x, length=2))(X),
    ],
)
def test_an_update_that_would_leave_a_tracer_is_refused_each_time(run, harvest):
    model = noisy()
    before = values(model)

    def f(x):
        return model(x, training=True)

    for _ in range(2):
        with refused("the Keras variable", "moving_mean", __file__, "model.stateless_call"):
            run(HARVESTS[harvest], f)
        assert all(a is b for a, b in zip(values(model), before, strict=True))


@pytest.mark.parametrize("harvest", HARVESTS)
def test_stateless_forms_work_under_jit(harvest):
    model, twin = noisy(), noisy()
    before = values(model)
    out = twin(X, training=True)
    updated = tuple(v.value for v in twin.non_trainable_variables)
    args = [
        [v.value for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables)
    ]
    run = jax.jit(HARVESTS[harvest](model.stateless_call), static_argnames="training")
    (y, state), _ = run(*args, X, training=True)
    same((y, tuple(state)), (out, updated), 1e-5)

    @jax.jit
    def in_scope(x):
        with keras.StatelessScope() as scope:
            y, _ = HARVESTS[harvest](model)(x, training=True)
        return y, tuple(map(scope.get_current_value, model.non_trainable_variables))

    same((in_scope(X), values(model)), ((out, updated), before), 1e-5)


def test_losses_are_kept():
    layer = layers.Dense(2, activity_regularizer="l2", kernel_regularizer="l1")
    layer(X)
    expected = tuple(layer.losses)
    layer(2 * X)
    jh.reap(jh.tap(layer))(X)
    same(tuple(layer.losses), expected)
    total, _, _ = jh.reap_grads(jh.tap(lambda x: 0 * layer(x).sum() + sum(layer.losses)))(X)
    same((total, tuple(layer.losses)), (sum(expected), expected))
    jh.sites(jh.tap(layer))(X)
    assert holds_no_tracer(layer.losses)


@pytest.mark.slow
def test_a_stateful_rnn_keeps_its_state():
    def make():
        keras.utils.set_random_seed(0)
        return layers.SimpleRNN(2, stateful=True, return_sequences=True, name="rnn")

    xs = X[None]
    twin = make()
    expected = [twin(xs) for _ in range(2)]
    model = make()
    for out in expected:
        reaps = jh.reap(jh.tap(model, {"cell": "rnn/*"}))(xs)
        same(reaps["cell"].swapaxes(0, 1), out, 1e-5)


def with_gradient(f):
    @ops.custom_gradient
    def g(x):
        return f(x), lambda upstream: upstream

    return g


CONTROL = {
    "cond": lambda f, x: ops.cond(x[0, 0] < 9, lambda: f(x), lambda: x),
    "switch": lambda f, x: ops.switch(jnp.int32(x[0, 0] < 9), [ops.sin, f], x),
    "scan": lambda f, x: ops.scan(lambda h, _: (f(h), None), x, length=1)[0],
    "while_loop": lambda f, x: ops.while_loop(
        lambda i, h: i < 1, lambda i, h: (i + 1, f(h)), (0, x)
    )[1],
    "remat": lambda f, x: keras.remat(f)(x),
    "custom_gradient": lambda f, x: with_gradient(f)(x),
}


@pytest.mark.parametrize("how", CONTROL)
def test_layers_and_sows_inside_keras_ops(how):
    dense = layers.Dense(3, name="dense")
    dense.build(X.shape)

    class Net(layers.Layer):
        def call(self, x):
            return 2 * CONTROL[how](lambda x: jh.sow(dense(x) + 1, "sown", mode="clobber"), x)

    net = Net(name="net")
    net.built = True
    out, reaps = jh.call_and_reap(jh.tap(net, "net/dense"), capacity=1)(X)
    tapped = getattr(reaps["net/dense"], "values", reaps["net/dense"]).reshape(X.shape)
    same((out, tapped, reaps["sown"]), (2 * dense(X) + 2, dense(X), dense(X) + 1), 1e-5)
    same(jh.plant(jh.tap(net))({"net/dense": 0.0}, X), np.full(X.shape, 2))
    same(jh.plant(net)({"sown": 0.0}, X), np.zeros(X.shape))


def test_outside_a_harvest_keras_is_as_it_was():
    jh.reap(jh.tap(noisy()))(X)
    variable = keras.Variable(np.zeros(2, "float32"))
    jax.make_jaxpr(variable.assign)(np.ones(2, "float32"))
    assert not holds_no_tracer(variable.value)


@pytest.mark.slow
def test_masks_survive_sites_and_taps():
    embed, pool = layers.Embedding(3, 1, mask_zero=True), layers.GlobalAveragePooling1D(name="pool")
    embed.build()
    embed.set_weights([np.array([[100.0], [1], [3]])])
    ids, ones = np.array([[1, 2, 0, 0]]), jnp.ones((1, 4, 1))

    def f(ids):
        return pool(jh.sow(embed(ids), "h")).sum()

    loss, _, grads = jh.reap_grads(f)(ids)
    same((loss, grads["h"].ravel()), (2, [0.5, 0.5, 0, 0]))
    for wrap in (jax.jit, jh.tap, lambda f: f):
        same(jh.plant(wrap(f))({"h": jh.at[0, 0].add(2.0)}, ids), 3)
    same((jh.plant(f)({"h": ones}, ids), pool(ones.at[0, 0].set(5))), (1, [[2]]))
    assert getattr(ones, "_keras_mask", None) is None
    same(jh.call_and_reap(lambda ids: pool(jh.tap(embed)(ids)))(ids)[0], [[2]])
    same(jh.reap(jh.tap(pool))(embed(ids)), {"pool": [[2]]})
    same(jh.reap_grads(lambda h: jh.sow(pool(h), "y").sum(), argnums=0)(embed(ids))[0], 2)


@pytest.mark.slow
def test_a_layers_site_is_its_result_and_not_its_loss_or_mask():
    dense = layers.Dense(2, activity_regularizer="l2", name="dense")
    parts = [layers.Masking(name="mask"), dense, layers.ActivityRegularization(1.0, name="only")]
    model = keras.Sequential([*parts, layers.GlobalAveragePooling1D(name="pool")], name="net")
    x = X.at[1].set(0)[None]
    reaps = jh.reap(jh.tap(lambda x: model(x) + sum(model.losses), "net/*"))(x)
    same(reaps, {"net/mask": x, "net/dense": dense(x), "net/pool": model(x)})
    same(jh.plant(jh.tap(model))({"net/dense": 1.0}, x), [[1, 1]])


def test_attributes_that_a_layer_sets_are_kept():
    class Keeping(layers.Layer):
        def call(self, x):
            self.last = jh.sow(2 * x, "y")
            self.history = [*getattr(self, "history", []), x.sum()]
            return x + 1

    layer = Keeping()
    jh.reap(jh.tap(layer))(X)
    jh.sites(jh.tap(layer))(3 * X)
    same(layer.last, 2 * X)
    jh.reap_grads(lambda x: layer(x).sum())(-X)
    same((layer.last, tuple(layer.history)), (-2 * X, (X.sum(), -X.sum())))


def test_predict_keeps_the_weights_when_it_is_refused():
    model = noisy()
    expected, x = model(X), np.asarray(X)
    with refused("`predict`", "jh.tap(model)", __file__):
        jh.reap(jh.tap(model.predict))(x, verbose=0)
    with refused("'sown'", "runs again"):
        jh.reap(model.predict)(x, batch_size=2, verbose=0)
    with refused("'sown'", "has shape"):
        jh.plant(model.predict)({"sown": np.ones(7)}, x, verbose=0)
    same(model(X), expected)


def test_a_plant_that_uses_a_variable_with_a_pending_update_is_refused():
    model = noisy()
    before, drop = values(model), functools.partial(model.layers[1], training=True)
    with refused("a plant uses a variable that the tapped function updates"):
        jh.plant(jh.tap(model))({"net/inner": drop}, X, training=True)
    same(values(model), before)


def test_a_cut_allows_a_variable_to_be_assigned_what_it_held():
    model = noisy()
    kernel = model.variables[0]

    def f(x, change):
        kernel.assign(jax.jit(change)(kernel.value))
        return model(x)

    same(jh.cut(f, "sown")(X, lambda w: w)[1](X[:, :1]), jh.plant(model)({"sown": X[:, :1]}, X))
    with refused("updates a model"):
        jh.cut(f, "sown")(X, jnp.negative)
