"""No key is drawn twice, and each follows from the seed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, count_to, jitted_or_not, refused, same
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxharvest as jh
from jaxharvest import state

pytestmark = pytest.mark.sample(1)


def draw(*args, **kwargs):
    return jax.random.key_data(state.next_key(*args, **kwargs))


def distinct(keys):
    return len(
        np.unique(np.concatenate([np.reshape(k, (-1, 2)) for k in jax.tree.leaves(keys)]), axis=0)
    )


def on_devices(f, kind=AxisType.Auto, check_vma=True):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    body = lambda x: jax.tree.map(lambda y: y[None], f(x[0]))  # noqa: E731
    spec = P(("a", "b"))
    mapped = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)
    return lambda x: mapped(jax.device_put(x, jax.NamedSharding(mesh, spec)))


MAPS = {
    "scan": lambda f: lambda x: lax.map(f, x),
    "vmap": jax.vmap,
    "pmap": jax.pmap,
    "auto": on_devices,
    "explicit": lambda f: on_devices(f, AxisType.Explicit),
}


@pytest.mark.slow
@jitted_or_not
@pytest.mark.parametrize("kind", MAPS)
def test_each_step_lane_and_device_gets_its_own(kind, wrap):
    def lane(n):
        count_to(n, lambda i: append(draw(), "key").astype(int)[0] * 0 + i)  # As many as `n` says.
        return draw(), jax.vmap(lambda _: jax.jit(draw)())(jnp.ones(2))

    def f(ns):
        return draw(), MAPS[kind](lane)(ns), draw()

    run = jh.call_and_reap(state.pure(f), capacity=6)
    (keys, _), reaps = wrap(run)({}, 0, jnp.arange(4))
    looped = np.asarray(reaps["key"].values)[np.asarray(reaps["key"].steps)[..., 0] >= 0]
    assert distinct((keys, looped)) == 2 + 4 * 3 + 6
    same(keys, jax.jit(run)({}, jax.random.key(0), jnp.arange(4))[0][0], 0)
    assert distinct((keys, wrap(run)({}, 1, jnp.arange(4))[0][0])) == 28


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vmap", "pmap", "auto", "explicit"])
def test_broadcast(kind):
    def lane(n):
        lax.cond(n > 1, lambda: draw()[:0].sum(), lambda: 0 * draw("other")[:0].sum())
        return lax.map(lambda _: draw(broadcast=True), jnp.ones(2))

    (keys, after), _ = state.pure(lambda ns: (MAPS[kind](lane)(ns), draw(broadcast=True)))(
        {}, 0, jnp.arange(4)
    )
    assert (distinct(keys), distinct(np.asarray(keys)[0]), distinct((keys, after))) == (2, 2, 3)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_vmap_around_devices_that_draw_in_different_branches(wrap):
    def branch():
        return draw() + state.variable("zero", lambda: jnp.uint32(0))

    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    def f(n):
        keys = [lax.cond(n[0] > i, branch, lambda: 0 * draw()) for i in (1, 2)]
        return jh.sow(jnp.stack([*keys, draw()]), "keys")

    def run(ns):
        return jh.reap(state.pure(f))({}, 0, ns)["keys"]

    ns = jnp.array([[0, 1, 2, 3], [3, 0, 3, 1]])
    same(wrap(jax.vmap(run))(ns), np.stack([jax.jit(run)(row) for row in ns]), 0)


def test_a_broadcast_key_on_a_path_that_only_some_devices_take():
    lane = lambda n: lax.cond(n > 1, lambda: draw(broadcast=True), lambda: jnp.zeros(2, "uint32"))  # noqa: E731
    with refused("is broadcast", "only some devices"):
        state.pure(jax.pmap(lane))({}, 0, jnp.arange(4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAPS)
def test_an_initialiser_draws_the_same_wherever_it_runs(kind):
    def layer(gain):
        init = lambda gain: (gain * draw(), draw(), jax.vmap(lambda _: draw())(jnp.ones(2)))  # noqa: E731
        return state.variable("w", init, gain), state.variable("v", init, 1)

    def mapped(gain, ns):
        return MAPS[kind](lambda n: n + jh.nest(layer, scope="s")(gain)[0][0][0])(ns)

    _, want = state.pure(jh.nest(layer, scope="s"))({}, 0, jnp.uint32(1))
    assert distinct(want) == 8
    same(
        jax.jit(state.pure(mapped))({}, 0, jnp.uint32(1), jnp.arange(4, dtype="uint32"))[1], want, 0
    )


def test_a_scan_draws_what_a_python_loop_does():
    looped = state.pure(lambda: jnp.stack([draw() for _ in range(3)]))({}, 7)
    same(state.pure(lambda: lax.map(lambda _: draw(), jnp.ones(3)))({}, 7), looped, 0)


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_what_successive_keys_draw_is_independent(impl):
    def samples(_):
        key = state.next_key()
        keys = key, *jax.random.split(key), jax.random.fold_in(key, 1)
        return jnp.concatenate([jax.random.normal(k, (2,)) for k in keys])

    steps = 4096
    run = state.pure(lambda: lax.map(samples, jnp.ones(steps + 1)))
    x = np.asarray(run({}, jax.random.key(0, impl=impl))[0])
    lagged = np.corrcoef(x[1:].T, x[:-1].T)[:8, 8:]
    assert np.abs(lagged).max() < 4.5 / steps**0.5  # Standard errors.


def test_streams_and_initialisers_do_not_disturb_each_other():
    def f(busy):
        if busy:
            draw("a"), draw("a", broadcast=True), state.variable("v", draw, "b")
        return draw("b"), draw("b"), state.variable("w", draw, "b"), draw(), draw("a")

    quiet, busy = (state.pure(f)({}, 0, flag) for flag in (False, True))
    same(quiet[0][:4], busy[0][:4], 0)
    assert distinct((quiet, busy)) == 7
    given, _ = state.pure(f)({}, {"default": 0, "b": 1}, False)
    same(given[3:], quiet[0][3:], 0)
    assert distinct((given, quiet[0])) == 8
    assert distinct(state.pure(lambda: (draw("a"), draw("b")))({}, {"a": 0, "b": 0})[0]) == 2


@pytest.mark.slow
@jitted_or_not
def test_keys_come_back_in_the_form_given(wrap):
    f = wrap(state.pure(lambda: lax.map(lambda _: state.next_key(), jnp.ones(2))))
    typed, _ = f({}, jax.random.key(3))
    assert (typed == f({}, np.int64(3))[0]).all()
    for legacy in (jax.random.PRNGKey(3), np.asarray(jax.random.PRNGKey(3))):
        same(f({}, legacy)[0], jax.random.key_data(typed), 0)
    assert f({}, jax.random.key(3, impl="rbg"))[0].dtype == jax.random.key(0, impl="rbg").dtype


@pytest.mark.slow
@jitted_or_not
@pytest.mark.parametrize("how", ["inside", "outside", "value_and_grad"])
def test_recomputation_reuses_its_keys(how, wrap):
    def f(remat, x):
        def noisy(x, _):
            return jnp.sin(x * jax.random.normal(state.next_key(), x.shape)), None

        return jax.vmap(lambda x: lax.scan(remat(noisy), x, length=3)[0])(x).sum()

    def gradient(remat, x):
        if how == "outside":
            return jax.grad(lambda x: state.pure(f)({}, 0, remat, x)[0])(x)
        if how == "inside":
            return state.pure(jax.grad(f, 1))({}, 0, remat, x)[0]
        loss = lambda: remat(lambda: f(remat, state.variables()["x"]))()  # noqa: E731
        return state.pure(state.value_and_grad(loss, "x"))({"x": x}, 0)[0][1]["x"]

    want = jax.jacfwd(lambda x: state.pure(f)({}, 0, lambda g: g, x)[0])(jnp.ones((2, 2)))
    same(wrap(lambda x: gradient(jax.checkpoint, x))(jnp.ones((2, 2))), want, 1e-5)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.hessian, lambda f: jax.jit(jax.jacfwd(f))])
def test_the_columns_of_a_jacobian_never_have_unlike_keys(outer):
    def noisy(x, broadcast=False):
        return (x**2).sum() * jax.random.normal(state.next_key(broadcast=broadcast))

    x, cached = jnp.arange(3.0), jax.jit(lambda x: noisy(x))
    with refused("test_keys.py", "`jax.jacfwd`", "broadcast=True"):
        state.pure(outer(noisy))({}, 0, x)
    state.pure(cached)({}, 0, x)
    with refused("test_keys.py", "`jax.jacfwd`"):
        state.pure(outer(cached))({}, 0, x)
    shared = lambda x: noisy(x, True)  # noqa: E731
    same(
        state.pure(outer(shared))({}, 0, x)[0], outer(lambda x: state.pure(shared)({}, 0, x)[0])(x)
    )


def test_refusals():
    with refused("test_keys.py", "the stream 'default'", "given none"):
        state.pure(draw)({}, None)
    with refused("the stream 'b'", "only ['a']", "'b' or 'default'"):
        state.pure(draw)({}, {"a": 0}, "b")
    for keys in (0.5, jax.random.split(jax.random.key(0)), np.ones(3), "0"):
        with refused("one key, an integer seed", "The order is"):
            state.pure(draw)({}, keys)


@pytest.mark.slow
def test_a_cached_draw_is_refused_under_a_jitted_jacobian():
    x, cached = jnp.arange(3.0), jax.jit(lambda x: x * jax.random.normal(state.next_key()))
    state.pure(cached)({}, 0, x)
    with refused("test_keys.py", "`jax.jacfwd`"):
        state.pure(jax.jit(jax.jacfwd(cached)))({}, 0, x)
    inside = jax.jacfwd(lambda x: state.pure(jax.vmap(cached))({}, 0, x)[0])(x)
    same(inside, jnp.diag(state.pure(jax.vmap(cached))({}, 0, jnp.ones(3))[0]))
