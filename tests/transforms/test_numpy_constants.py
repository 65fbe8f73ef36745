"""A NumPy array that a function closes over, and that is written to between two calls."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, refused, same
from jax import lax

import jaxharvest as jh
from jaxharvest import state

X = np.float32([1, 2])


@pytest.fixture(autouse=True)
def without_collection():
    """A jaxpr that is garbage still holds its constants, until Python happens to collect it."""
    gc.disable()
    yield
    gc.enable()


def scaled_by(weights):
    return jax.named_call(lambda h: append(h * weights), name="layer")


def looped(layer):
    step = lambda h, _: (layer(h), None)  # noqa: E731
    return lambda x: lax.scan(step, x, length=1)[0]


def counted(layer):
    step = lambda _, h: layer(h)  # noqa: E731
    return lambda x: lax.fori_loop(0, 1, step, x)


BODIES = {
    "scan": looped,
    "fori_loop": counted,
    "cond": lambda layer: lambda x: lax.cond(True, layer, layer, x),
    "switch": lambda layer: lambda x: lax.switch(0, [layer, layer], x),
    "checkpoint": jax.checkpoint,
}


@pytest.mark.parametrize("around", BODIES.values(), ids=BODIES)
def test_tap_sees_a_write_that_a_cached_body_sees(around):
    weights = np.ones(2, np.float32)
    f = around(scaled_by(weights))
    for scale in (1, 10):
        weights[:] = scale
        out, reaps = jh.call_and_reap(jh.tap(f, "**/layer"), allowlist=["**/layer"])(jnp.array(X))
        same((f(X), out, *(x.ravel() for x in reaps.values())), (scale * X,) * 3)


def test_a_write_after_a_loop_does_not_reach_the_loop():
    weights = np.ones(2, np.float32)
    first = looped(scaled_by(weights))

    def f(x):
        weights[:] = 2
        x = first(x)
        weights[:] = 5
        return first(x)

    same(jh.call_and_reap(jh.tap(f, {"out": "layer"}))(jnp.array(X))[0], 10 * X)


def resumed(f, x):
    value, resume = jh.cut(lambda x: f(jh.sow(x, "x")), "x")(x)
    return resume(value)


def through_a_view(f, x):
    copy = jax.named_call(jnp.copy, name="copy")
    return jh.reap(jh.tap(copy, {"viewed": jh.view("copy", f)}))(x)["viewed"].ravel()


WAYS = {
    "call_and_ldj": lambda f, x: jh.call_and_ldj(f)(x)[0],
    "inverse": lambda f, x: x * x / jh.inverse(f)(x),
    "inverse of a loop": lambda f, x: x * x / jh.inverse(looped(f))(x),
    "reap": lambda f, x: jh.call_and_reap(lambda x: f(append(x)))(x)[0],
    "from the end": lambda f, x: jh.plant(lambda x: f(append(x)))({"h": jh.at[-1].add(0)}, x),
    "cut": resumed,
    "reap_grads": lambda f, x: x * jh.reap_grads(lambda x: f(append(x)).sum())(x)[2]["h"][0],
    "sweep": lambda f, x: jh.sweep(lambda x: f(jh.sow(x, "x")).sum(), "x", axes=0)(x)[::-1],
    "handle": lambda f, x: jh.handle(f, {"mul": lambda s, a, b, **_: (a * b, s)})(0, x)[0],
    "pure": lambda f, x: state.pure(f)({}, 0, x)[0],
    "view": through_a_view,
    "function plant": lambda f, x: jh.plant(jax.jit(append))({"h": f}, x),
}


@pytest.mark.parametrize("run", WAYS.values(), ids=WAYS)
def test_a_write_to_a_64_bit_array_is_seen_and_plain_jax_is_left_alone(run):
    weights = np.ones(2)
    f = lambda x: x * weights  # noqa: E731
    for scale in (1, 10):
        weights[:] = scale
        same(lax.mul(X, weights), scale * X)
        same(run(f, jnp.array(X)), scale * X)


@pytest.mark.parametrize("way", ["call_and_ldj", "reap", "cut", "function plant"])
def test_it_is_seen_though_a_jaxpr_of_the_users_holds_the_old_values(way):
    weights = np.ones(2)
    f = lambda x: x * weights  # noqa: E731
    held = jax.make_jaxpr(f)(X)
    weights *= 10
    same(WAYS[way](f, jnp.array(X)), 10 * X)
    del held


@pytest.mark.sample(6)
@pytest.mark.parametrize("before", ["f", "h", "fh", "hf"])
@pytest.mark.parametrize("is_tapped", [True, False])
@pytest.mark.parametrize("around", [jax.jit, *BODIES.values()], ids=["jit", *BODIES])
def test_a_harvest_agrees_with_a_cached_body_after_a_write(around, is_tapped, before):
    weights, x = np.ones(2), jnp.array(X)
    f = around(jax.named_call(lambda h: jh.sow(h, "h", mode="clobber") * weights, name="layer"))
    harvested = jh.call_and_reap(jh.tap(f, "**/layer") if is_tapped else f, allowlist="h")
    for call in before:
        (f if call == "f" else harvested)(x)
    weights *= 10
    expected = X if "f" in before else 10 * X  # JAX keeps what it traced for `f`.
    same((harvested(x)[0], f(x)), (expected, expected))


def test_first_nan_sees_it():
    weights = np.ones(2)
    f = lambda x: jnp.log(x * weights)  # noqa: E731
    assert jh.first_nan(f)(jnp.array(X)) is None
    weights *= -1
    assert jh.first_nan(f)(jnp.array(X)) is not None


def test_an_array_that_is_used_twice_is_one_constant():
    weights = np.ones(100)
    f = jh.reap(lambda x: append(x * weights + weights))
    assert len(jax.make_jaxpr(f)(jnp.ones(100)).consts) <= 1


@pytest.mark.sample(3)
@pytest.mark.parametrize("is_called_first", [True, False])
@pytest.mark.parametrize("is_tapped", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sweep_agrees_with_its_metric_or_is_refused(dtype, is_tapped, is_called_first):
    weights, x = np.ones(2, dtype), jnp.array(X)
    total = jax.jit(lambda h: (h * weights).sum())
    site = jax.named_call(jnp.copy, name="h") if is_tapped else lambda x: jh.sow(x, "h")
    metric = lambda x: total(site(x))  # noqa: E731
    sweep = jh.sweep(jh.tap(metric, "h") if is_tapped else metric, "h", axes=0)
    if is_called_first:
        same(metric(x), 3)
    same(sweep(x), [2, 1])
    weights *= 10
    scale = 1 if is_called_first else 10  # JAX keeps what it compiled.
    same(metric(x), 3 * scale)
    # Our program follows a 32-bit array only if its jaxpr holds no copy.
    if dtype is np.float32 and is_tapped != is_called_first:
        for _ in range(2):
            with refused("closes over a NumPy array", "jax.clear_caches()", __file__):
                sweep(x)
    else:
        same(sweep(x), [2 * scale, scale])


def flipping(x):
    """Two couplings, with one mask that is flipped in place between them."""
    mask = np.array([True, False])
    for _ in range(2):
        scale = jnp.exp(jnp.tanh(jnp.where(mask, x, 0).sum()))
        x = jh.sow(jnp.where(mask, x, x * scale + 1), "h", mode="append")
        mask ^= True
    return x


@pytest.mark.slow
def test_a_write_between_two_uses_of_an_array():
    def clean(x):
        x = x.at[1].set(x[1] * jnp.exp(jnp.tanh(x[0])) + 1)
        return x.at[0].set(x[0] * jnp.exp(jnp.tanh(x[1])) + 1)

    y = clean(x := jnp.array([0.5, 2.0]))
    same(jh.inverse(flipping)(y), x, 1e-5)
    value, resume = jh.cut(flipping, "h", step=0)(x)
    same(resume(value), y)
    same(jh.sweep(flipping, "h", axes=0, value=lambda z: z)(x), jnp.stack([y, y]))
    found, expected = (
        jh.log_prob(lambda key, f=f: f(jax.random.normal(key, (2,))))(y) for f in (flipping, clean)
    )
    same(found, expected, 1e-5)


def with_rule(layer):
    custom = jax.custom_jvp(layer)
    custom.defjvp(lambda primals, tangents: (layer(*primals), layer(*tangents)))
    return custom


def tripling(around, size=2):
    """Multiplies by an array of ones, and then by the same array, which now holds threes."""

    def f(x):
        scale = np.ones(size, np.float32)
        for _ in range(2):
            x = append(jax.block_until_ready(around(lambda h: h * scale)(x)))  # noqa: B023
            scale *= 3
        return x

    return f


@pytest.mark.sample(2)
@pytest.mark.parametrize("around", [lambda f: f, *BODIES.values()], ids=["bare", *BODIES])
def test_a_write_between_two_bodies_that_use_an_array(around):
    f, x = tripling(around), jnp.array([1.0, 2.0])
    total = lambda x: f(jh.sow(x, "x")).sum()  # noqa: E731
    same(f(x), 3 * x)
    same(jh.inverse(f)(3 * x), x)
    value, resume = jh.cut(f, "h", step=0)(x)
    same(resume(value), 3 * x)
    same(jh.call_and_reap(f, select=jh.at[-1])(x), (3 * x, {"h": 3 * x}))
    same(jh.sweep(total, "x", axes=0)(x), [6, 3])
    edges = jh.edge_effects(total, {"x": 0}, {"h": 0}, method="exact")(x)
    same(edges["x", "h"], [[-3, -3], [-6, -6]])
    loss = state.value_and_grad(lambda: total(state.variable("w", lambda: x)), "w")
    same(state.pure(loss)({}, 0)[0][0], 9)


def test_a_write_to_an_array_that_a_custom_rule_reads():
    f, x = tripling(with_rule), jnp.ones(2)
    for run in (
        lambda: jh.cut(f, "h", step=0)(x),
        lambda: jh.sweep(f, "h", axes=0)(x),
        lambda: state.pure(
            state.value_and_grad(lambda: f(state.variable("w", lambda: x)).sum(), "w")
        )({}, 0),
    ):
        with refused("writes to a NumPy array of float32[2]", "custom derivative", __file__):
            run()


@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint])
def test_a_write_to_an_array_that_is_too_large_to_copy(around):
    with refused("writes to a NumPy array of float32[1100000]", "`w = w * 2`", __file__):
        jh.cut(tripling(around, 1_100_000), "h", step=0)(jnp.ones(1_100_000))
