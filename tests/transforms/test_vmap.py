import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, count_to, jitted_or_not, layers, normal, refused, same
from jax import lax

import jaxharvest as jh


def signed(x):
    return lax.cond(x < 0, lambda: clobber(100 * x), lambda: clobber(10 * x))


def uneven(x):
    return append(lax.switch(x.astype(int) % 3, [lambda: x, lambda: append(x), lambda: layers(x)]))


PROGRAMS = {
    "scan": layers,
    "cond": signed,
    "strict cond": lambda x: lax.cond(x < 0, lambda: jh.sow(-x, "h"), lambda: jh.sow(2 * x, "h")),
    "uneven switch": uneven,
    "while": lambda x: append(count_to(x)),
    "while in cond": lambda x: lax.cond(x > 1, count_to, append, x),
    "sow_cond": lambda x: jh.sow_cond(x, x > 0, "h"),
    "constant": lambda x: x + jh.sow(jnp.ones(()), "h"),
    "pytree": lambda x: jh.sow({"x": x, "one": jnp.ones(2)}, "h")["x"],
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", PROGRAMS)
@jitted_or_not
def test_a_harvest_commutes_with_vmap(wrap, name):
    f, xs = PROGRAMS[name], jnp.array([[-1.0, 1.0, 3.0], [2.0, 0.0, 4.0]])
    options = {"capacity": 4} if name != "scan" else {}
    plants = {"h": jh.indexed(lambda v, *steps: jax.tree.map(lambda v: v + 0.125 * sum(steps), v))}
    harvest = jh.harvest(f, **options)
    one_by_one = [[harvest(plants, x) for x in row] for row in xs]
    stack = lambda trees: jax.tree.map(lambda *leaves: np.stack(leaves), *trees)  # noqa: E731
    want = stack([stack(row) for row in one_by_one])
    same(wrap(jh.harvest(jax.vmap(jax.vmap(f)), **options))(plants, xs), want)
    same(wrap(jax.vmap(jax.vmap(lambda x: harvest(plants, x))))(xs), want)


@pytest.mark.slow
def test_only_the_outer_of_two_vmaps_batches_the_condition():
    def f(limit, x):
        return count_to(limit, lambda i: i + 0 * append(i * x))

    limits, xs = jnp.array([1, 3]), jnp.array([10, 20, 30])
    inner, outer = (None, 0), (0, None)
    reaped = jh.reap(jax.vmap(jax.vmap(f, inner), outer), capacity=3)(limits, xs)["h"]
    same(reaped.count, [[1, 1, 1], [3, 3, 3]])
    same(reaped.values[:, 2], [[30, 0, 0], [30, 60, 90]])
    swapped = jh.reap(jax.vmap(jax.vmap(f, outer), inner), capacity=3)(limits, xs)["h"]
    same(swapped, jax.tree.map(lambda x: x.swapaxes(0, 1), reaped))


def test_batch_axes_lead_whatever_the_in_axes():
    xs = normal(2, 3, 4)
    f = jax.vmap(jax.vmap(append, in_axes=1), in_axes=2, out_axes=1)
    same(jh.call_and_reap(f)(xs), (f(xs), {"h": xs.transpose(2, 1, 0)[:, :, None]}))
    assert jh.sites(f)(xs)["h"].axes == ("vmap", "vmap", "append")


@pytest.mark.sample(1)
@jitted_or_not
def test_per_lane_plants(wrap):
    plant, xs = wrap(jh.plant(jax.vmap(layers))), jnp.zeros(2)
    same(plant({"h": np.array([[1, 2, 30], [4, 5, 60]])}, xs), [30, 60])
    same(plant({"h": np.array([[7], [8]])}, xs), [7, 8])
    same(plant({"h": jh.at[-1, 1].set(10)}, xs), [3, 11])
    same(plant({"h": jh.at[[0, 1], [0, 2]].add([10, 20])}, xs), [13, 23])
    same(wrap(jh.plant(jax.vmap(signed)))({"h": jnp.array([5, 6])}, jnp.array([-1.0, 1.0])), [5, 6])


def test_functions_see_one_lane_and_may_use_its_axis_name():
    f, xs = jax.vmap(layers, axis_name="i"), jnp.array([[0.0], [2.0]])

    def centre(h):
        assert h.shape == (1,)
        return h - lax.pmean(h, "i") + lax.axis_index("i")

    same(jh.plant(f)({"h": centre}, xs), [[-2], [3]])
    same(jh.reap(f, reduce=lambda h: lax.psum(h.sum(), "i"))(xs), {"h": [[4, 6, 8]] * 2})


@pytest.mark.slow
def test_sites_around_collectives_over_a_named_axis():
    def f(x):
        total = jh.sow(lax.psum(jh.sow(x, "before"), "i"), "after")
        return lax.cond(
            x > 1, lambda: jh.sow(total + lax.axis_index("i"), "in"), lambda: jh.sow(x, "in")
        )

    g, xs = jax.vmap(f, axis_name="i"), jnp.array([1.0, 2.0])
    want = {"before": [1, 2], "after": [3, 3], "in": [1, 4]}
    same(jh.reap(g)(xs), want)
    same(jh.reap(jax.grad(lambda xs: jax.jit(g)(xs).sum()))(xs), want)
    same(jh.plant(jax.grad(lambda xs: g(xs).sum()))({"after": lambda t: 5 * t}, xs), [6, 5])


def test_a_site_that_does_not_vary_stays_unbatched():
    f = jax.vmap(lambda x: (x, jh.sow(jnp.ones(()), "h")), out_axes=(0, None))
    same(jh.harvest(f)({"h": lambda h: 2 * h}, jnp.zeros(3)), (([0, 0, 0], 2), {"h": [2, 2, 2]}))
    same(jh.plant(f)({"h": [5]}, jnp.zeros(3))[1], 5)
    for plant in (jnp.arange(3), jh.at[1].set(0)):
        with refused("Site 'h' (sown at ", "same on every lane", "Put the harvest inside the map"):
            jh.plant(f)({"h": plant}, jnp.zeros(3))


def test_jaxs_own_vmaps_add_axes():
    f = lambda x: jh.sow(2 * x, "h")  # noqa: E731
    same(jh.reap(jax.jacfwd(f))(jnp.ones(3)), {"h": np.full((3, 3), 2)})
    same(jh.reap(jax.jacrev(f))(jnp.ones(3)), {"h": [2, 2, 2]})
    batched = jh.reap(lambda xs: lax.map(append, xs, batch_size=2))(jnp.arange(6))
    same(batched, {"h": [[0, 2, 4], [1, 3, 5]]})


def test_an_empty_batch():
    same(jh.reap(jax.vmap(layers))(jnp.zeros(0)), {"h": np.zeros((0, 3))})


def test_under_sowing_alone_batched_code_still_runs():
    def loss(xs):
        return (jax.vmap(signed)(xs) * jax.vmap(lambda x: count_to(lax.stop_gradient(x)))(xs)).sum()

    xs = jnp.array([-1.0, 2.0])
    with jh.sowing():
        got = jax.value_and_grad(loss)(xs), jax.jit(jax.vmap(jax.grad(loss)))(xs[None])
    same(got, (jax.value_and_grad(loss)(xs), jax.grad(loss)(xs)[None]))
