"""`tap` with JAX's transformations inside it and around it."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, eager, jitted_or_not, loop, normal, operations, refused, same
from jax import lax
from jax.experimental import checkify

import jaxharvest as jh

X, W = normal(3), normal(3, 3, seed=1) / 2


def scoped(name, f):
    return jax.named_call(f, name=name)


inner = scoped("inner", lambda x: jnp.tanh(W @ x))


def with_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda xs, dots: (g(*xs), 7 * dots[0]))
    return g


def with_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, ct: (7 * ct,))
    return g


def on_devices(f):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))


ONCE = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "cond": lambda f: lambda x: lax.cond(x[0] < 9, f, lambda x: f(-x), x),
    "switch": lambda f: lambda x: lax.switch(jnp.int32(x[0] < 9), [jnp.sin, f, jnp.cos], x),
    "all": lambda f: jax.jit(with_vjp(jax.checkpoint(with_jvp(f)))),
}


@pytest.mark.sample(4)
@jitted_or_not
@pytest.mark.parametrize("how", ONCE)
def test_scopes_in_bodies_get_their_full_paths(how, wrap):
    f = jh.tap(scoped("outer", lambda x: 2 * ONCE[how](scoped("mid", inner))(x)), "**/inner")
    same(wrap(jh.reap(f))(X), {"outer/mid/inner": jnp.tanh(W @ X)})
    same(wrap(jh.plant(f))({"**/inner": 1.0}, X), [2, 2, 2])


def test_scopes_in_a_while_and_its_condition():
    small, double = scoped("test", lambda x: x < 5), scoped("step", lambda x: 2 * x)
    f = jh.tap(scoped("s", lambda x: lax.while_loop(small, double, x)), "s/*")
    reaps = jh.reap(f, capacity=4)(1.0)
    same({k: v.values for k, v in reaps.items()}, {"s/test": [1, 1, 1, 0], "s/step": [2, 4, 8, 0]})


@pytest.mark.sample(1)
@pytest.mark.parametrize("rule", [with_jvp, with_vjp])
@jitted_or_not
def test_a_rule_that_runs_the_scope_has_its_site(rule, wrap):
    layer = wrap(rule(inner))
    f = jh.tap(lambda x: (layer(layer(x)) ** 2).sum(), {"h": "inner"})
    h = jnp.stack([jnp.tanh(W @ X), jnp.tanh(W @ jnp.tanh(W @ X))])
    same(jh.call_and_reap(jax.grad(f))(X), (98 * h[1], {"h": h}), 1e-5)
    same(jh.plant(jax.grad(f))({"h": jh.at[1].set(1.0)}, X), [98, 98, 98])


def test_the_solver_of_custom_root():
    def root(a):
        def newton(f, x):
            return loop(scoped("step", lambda x: x - f(x) / (2 * x)), x, 5)

        return lax.custom_root(lambda x: x**2 - a, 1.0, newton, lambda g, y: y / g(1.0))

    f = jh.call_and_reap(jh.tap(root, "step"))
    (out, reaps), slope = jax.value_and_grad(f, has_aux=True)(4.0)
    same((out, slope, reaps["step"][:2]), (2, 0.25, [2.5, 2.05]))


def test_explicit_shardings_are_kept():
    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        x = jax.reshard(normal(4, 3), jax.P("d"))
        f = jh.tap(lambda x: loop(scoped("s", lambda h: h @ h.sum(0)[:, None] * h), x, 2), "s:in")
        out, reaps = jax.jit(jh.harvest(f))({"s:in": jh.at[1].multiply(0.0)}, x)
    assert jax.typeof(reaps["s:in"]).sharding.spec == jax.P(None, "d", None)
    same((out, np.asarray(reaps["s:in"])[0]), (np.zeros((4, 3)), x))


@pytest.mark.slow
def test_transformations_around_a_tap_commute_with_the_harvest():
    f, xs = jh.tap(lambda x: loop(inner, x, 2).sum()), normal(4, 3)
    same(jh.reap(jax.vmap(f))(xs), jax.vmap(jh.reap(f))(xs))
    same(jh.reap(jax.grad(f))(X), jh.reap(f)(X))
    plants = {"inner": jh.at[0, 1].set(0.0)}
    by_hand = jax.grad(lambda x: jnp.tanh(W @ jnp.tanh(W @ x).at[1].set(0)).sum())(X)
    same(jh.plant(jax.grad(f))(plants, X), by_hand)
    same(jax.grad(jh.plant(f), 1)(plants, X), by_hand)


def test_a_shard_map_adds_its_device_axis():
    f = jh.tap(scoped("s", on_devices(scoped("local", lambda x: 2 * x))))
    x = jnp.arange(4.0)
    same(jax.jit(jh.reap(f))(x), {"s/local": 2 * x[:, None], "s": 2 * x})
    same(jh.plant(f)({"s/local": jh.at[1].set(9.0)}, x), [0, 9, 4, 6])


def test_refs_and_callbacks_stay_in_order():
    seen = []

    def f(ref, x):
        with jax.named_scope("s"):
            ref[...] += x
            jax.debug.callback(seen.append, x, ordered=True)
            return 2 * ref[...]

    ref = jax.new_ref(1.0)
    same(jh.reap(jh.tap(jax.jit(f), ["s", "s:in"]))(ref, 2.0), {"s": 6, "s:in": 2})
    jax.effects_barrier()
    assert (ref[...], seen) == (3, [2])


def test_a_scope_in_a_primitive_with_no_rule_is_refused():
    def f(b):
        half = scoped("half", lambda _, x: x / 2)
        return scoped("solve", jax.custom_derivatives.linear_call)(half, half, (), b)

    with refused("'solve/half'", "inside `linear_call`"):
        jh.reap(jh.tap(f))(X)
    same(jh.reap(jh.tap(f, "solve"))(X), {"solve": X / 2})
    assert "refused" in str(jh.sites(jh.tap(f))(X))
    assert list(jh.reap(jh.tap(scoped("s", jnp.linalg.solve)))(W, X)) == ["s"]


def test_checkify_goes_around_the_tap():
    log = scoped("s", jnp.log)
    with refused("'s'", "under `checkify`", "checkify(jh.tap(f))"):
        jh.reap(jh.tap(checkify.checkify(log, checkify.float_checks)))(2.0)
    same(jh.reap(checkify.checkify(jh.tap(log), checkify.float_checks))(2.0), {"s": np.log(2)})


# Derivatives inside the tap

LAYERS = {
    "plain": lambda x: inner(inner(x)),
    "jit": jax.jit(lambda x: inner(inner(x))),
    "shared jit": lambda x, f=jax.jit(inner): f(f(x)),  # noqa: B008
    "scan": lambda x: loop(inner, x, 2),
    "remat in scan": lambda x: loop(jax.checkpoint(inner), x, 2),
    "invariant work in scan": lambda x: loop(
        scoped("inner", lambda h, w=W: jnp.tanh((w + 0 * jnp.sin(x)) @ h)), x, 2
    ),
    "invariant work in scan in remat": jax.checkpoint(
        lambda x: loop(scoped("inner", lambda h: jnp.tanh((W + 0 * jnp.sin(x)) @ h)), x, 2)
    ),
    "cond": lambda x: lax.cond(x[0] < 9, inner, lambda x: inner(-x), inner(x)),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("how", LAYERS)
def test_under_an_inner_grad_the_forward_values_are_read(how):
    def loss(x):
        with jax.named_scope("loss"):
            return (scoped("net", LAYERS[how])(x) ** 2).sum()

    h = jnp.tanh(W @ X)
    last = jnp.tanh(W @ h)
    expected = {"loss/net/inner": jnp.stack([h, last]), "loss/net": last, "loss": last @ last}
    grad, reaps = jh.call_and_reap(jh.tap(jax.grad(loss)))(X)
    same((grad, reaps), (jax.grad(loss)(X), expected), 1e-5)


def test_under_an_inner_grad_plants_and_gradients_are_refused():
    step = scoped("step", lambda x: x - jax.grad(lambda x: inner(x).sum())(x))
    with refused("'step/inner'", "can be reaped", "jax.grad(jh.tap(f))"):
        jh.plant(jh.tap(step))({"step/inner": 0.0}, X)
    with refused("'step/inner'", "has no plant or gradient"):
        jh.reap_grads(jh.tap(lambda x: step(x).sum()))(X)
    same(jh.plant(jh.tap(step))({"step": 0.0}, X), np.zeros(3))


@pytest.mark.sample(1)
@pytest.mark.parametrize("last", [jnp.sin, jax.nn.silu, jnp.square])
def test_the_loss_that_an_inner_grad_drops_is_told_from_the_residuals_of_its_call(last):
    f = scoped("inner", lambda x: last(x.sum()))
    same(jh.reap(jh.tap(jax.grad(f)))(X), {"inner": f(X)})


def linearised(x):
    _, linear = jax.linearize(lambda x: inner(x).sum(), x)
    return jax.linear_transpose(linear, x)(1.0), linear(x)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jax.jvp(inner, (x,), (x,)),
        jax.jacfwd(inner),
        jax.hessian(inner),
        linearised,
        jax.grad(scoped("inner", lambda x: lax.tanh(x.sum()))),
    ],
)
def test_a_value_that_may_be_a_tangent_or_a_residual_is_refused(f):
    with refused("'inner'", "cannot be told from its tangents", "jax.grad(jh.tap(f))"):
        jh.reap(jh.tap(f))(X)
    assert jh.sites(jh.tap(f))(X)["inner"].spec is None


# Cost


def test_it_compiles_to_what_one_would_write():
    def by_hand(x):
        return lax.scan(lambda h, _: (inner(h),) * 2, x, length=3)

    tapped = jh.call_and_reap(jh.tap(lambda x: loop(inner, x, 3)))
    assert operations(tapped, X) == operations(by_hand, X)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: jax.jit(with_jvp(f)), eager])
def test_repeated_calls_do_not_compile(wrap):
    f = wrap(inner)

    def run(value):
        return jh.harvest(jh.tap(f, ["inner", "inner:in"]))({"inner:in": value}, X)

    run(0.0)
    with compilations() as events:
        out, _ = run(1.0)
    assert not events
    same(out, jnp.tanh(W.sum(1)))


def test_nothing_outlives_a_call():
    def run():
        weight = normal(3)
        with jax.checking_leaks():
            jh.reap(jh.tap(jax.jit(scoped("s", lambda x: loop(inner, x * weight, 2))), "**:*"))(X)
        return weakref.ref(weight)

    weight = run()
    jax.clear_caches()
    gc.collect()
    assert weight() is None


def test_scopes_nest_thirty_deep():
    f = scoped("s", lambda x: x + 1)
    for _ in range(29):
        f = scoped("s", lambda x, f=f: loop(f, x, 1))
    (value,) = jax.eval_shape(jh.reap(jh.tap(f, "/".join("s" * 30))), 0.0).values()
    assert value.shape == (1,) * 29


# Values that only seem to be one


@pytest.mark.parametrize("rule", [with_jvp, with_vjp])
def test_an_identity_with_a_rule_gives_another_value(rule):
    def f(x):
        y, boosted = scoped("make", lambda x: (y := 2 * x, rule(lambda y: y)(y)))(x)
        return scoped("use", jnp.add)(y, boosted)

    grad = jax.grad(jh.tap(f, ["make", "make:out*", "use:in*"]))
    same(jh.plant(grad)({"use:in": lambda v: v}, 1.0), 16)
    same(jh.plant(grad)({"make": 0.0}, 1.0), 2)


def test_an_identity_on_devices_gives_another_value():
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    tile = jax.shard_map(
        lambda x: x, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("d"), check_vma=False
    )
    same(jh.reap(jh.tap(scoped("s", lambda x: tile(2 * x))))(X), {"s": jnp.tile(2 * X, 4)})


@pytest.mark.parametrize("wrap", [eager, jax.jit])
def test_a_value_that_passes_a_sow_and_goes_around_it_can_only_be_read(wrap):
    sow = wrap(lambda x: jh.sow(x, "sown"))
    f = jh.tap(lambda x: scoped("s", jnp.add)(x, sow(x)), "s:in")
    same(jh.harvest(f)({"sown": 5.0}, 1.0)[0], 6)
    with refused("'s:in'", "both through a `sow` and past it"):
        jh.plant(f)({"s:in": 0.0}, jnp.array(1.0))
    through = jh.tap(scoped("s", lambda x: sow(x + 1)))
    same(jh.plant(through)({"sown": 5.0, "s": jnp.square}, 1.0), 25)
