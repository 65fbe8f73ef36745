"""Under a `vmap` inside the tapped function, a site is what a `sow` in its place would be."""

import jax
import jax.numpy as jnp
import pytest
from helpers import jitted_or_not, loop, normal, operations, refused, same
from jax import lax

import jaxharvest as jh

W, XS = normal(3, 3, seed=1), normal(3, 3)


def plain(x):
    return jnp.tanh(W @ x)  # JAX's rule for this product puts the lanes last.


layer = jax.named_call(plain, name="s")


def sown(mode):
    return lambda x: jh.sow(plain(x), "s", mode=mode)


PROGRAMS = {
    "plain": ("strict", jax.vmap),
    "other axes": ("strict", lambda f: jax.vmap(f, 1, 1)),
    "jit inside": ("strict", lambda f: jax.vmap(jax.jit(f))),
    "jit outside": ("strict", lambda f: jax.jit(jax.vmap(f))),
    "nested": ("strict", lambda f: jax.vmap(lambda x: jax.vmap(lambda g: f(g * x))(x))),
    "vectorize": ("strict", lambda f: jnp.vectorize(f, signature="(n)->(n)")),
    "not mapped": ("strict", lambda f: jax.vmap(lambda x: x + f(W[0]))),
    "named": ("strict", lambda f: jax.vmap(lambda x: f(x - lax.pmean(x, "i")), axis_name="i")),
    "twice": ("append", lambda f: jax.vmap(lambda x: f(f(x)))),
    "scan inside": ("append", lambda f: jax.vmap(lambda x: loop(f, x, 2))),
    "scan outside": ("append", lambda f: lambda x: loop(jax.vmap(f), x, 2)),
    "cond": ("clobber", lambda f: jax.vmap(lambda x: lax.cond(x[0] > 0.11, f, jnp.sin, x))),
}


QUICK = ("other axes", "scan inside", "cond")


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in PROGRAMS],
)
def test_reaps_and_plants_are_those_of_a_sow(name):
    mode, program = PROGRAMS[name]
    tapped, marked = jh.tap(program(layer), "s"), program(sown(mode))
    assert jh.sites(tapped)(XS)["s"].axes == jh.sites(marked)(XS)["s"].axes
    plant = (lambda h: h / h.sum()) if name == "not mapped" else jh.at[0].set(0.0)
    run = lambda f: jax.jit(lambda xs: jh.harvest(f)({"s": plant}, xs))(XS)  # noqa: E731
    same(run(tapped), run(marked), 1e-5)
    same(jax.jit(jh.call_and_reap(tapped))(XS), jax.jit(jh.call_and_reap(marked))(XS), 1e-5)


@pytest.mark.sample(1)
@jitted_or_not
def test_the_first_index_is_the_example(wrap):
    f, by_hand = jh.tap(jax.vmap(layer), ["s", "s:in", "s:dot_general"]), jnp.tanh(XS @ W.T)
    same(wrap(jh.reap(f))(XS), {"s": by_hand, "s:in": XS, "s:dot_general": XS @ W.T}, 1e-5)
    same(wrap(jh.plant(f))({"s": jh.at[0].set(0.0)}, XS), by_hand.at[0].set(0), 1e-5)
    _, _, grads = wrap(jh.reap_grads(lambda xs: (f(xs) * W).sum()))(XS)
    same(grads["s"], W)


@pytest.mark.sample(1)
@jitted_or_not
def test_each_lane_of_a_while_has_its_own_steps(wrap):
    def halve(n, least):
        return lax.while_loop(lambda n: n > least, jax.named_call(lambda n: n // 2, name="step"), n)

    f, args = jh.tap(jax.vmap(halve), [":while0", "step"]), (jnp.array([4, 16]), jnp.array([2, 3]))
    out, reaps = wrap(jh.call_and_reap(f, capacity=3))(*args)
    same((out, reaps[":while0"].values), ([2, 2], ([[2, 0, 0], [8, 4, 2]],)))
    same(reaps["step"].count, [1, 3])
    same(jh.plant(f)({":while0": lambda c: (c[0] - 1,)}, *args), [1, 2])


@pytest.mark.slow
def test_derivatives_on_either_side():
    by_hand = jnp.tanh(XS @ W.T)
    outside = jax.grad(lambda xs: (jax.vmap(layer)(xs) ** 2).sum())
    inside = jax.vmap(jax.grad(lambda x: (layer(x) ** 2).sum()))
    for f in (outside, inside):
        same(jh.call_and_reap(jh.tap(f))(XS), (f(XS), {"s": by_hand}), 1e-5)
    f = jax.jacrev(lambda x: 2 * layer(x))
    same(jh.call_and_reap(jh.tap(f))(XS[0]), (f(XS[0]), {"s": by_hand[0]}), 1e-5)


def test_lanes_that_were_lost_before_the_tap_are_refused():
    def repeated(x):
        return lax.while_loop(lambda x: x[0] > 0.5, layer, x)

    for f in (layer, repeated):
        batched = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(jax.vmap(f))(XS))
        with refused("'s'", "which axis holds the lanes", "jax.vmap(jh.tap(f))"):
            jh.reap(jh.tap(batched), capacity=2)(XS)


def test_it_compiles_to_the_plain_vmap():
    def by_hand(xs):
        return jax.vmap(lambda x: (2 * (h := plain(x)), h))(xs)

    tapped = jh.call_and_reap(jh.tap(jax.vmap(lambda x: 2 * layer(x))))
    assert operations(tapped, XS) == operations(by_hand, XS)
