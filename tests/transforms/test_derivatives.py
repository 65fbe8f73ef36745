import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    append,
    clobber,
    count_to,
    jitted_or_not,
    loop,
    normal,
    refused,
    same,
    temporaries,
)
from jax import lax
from jax._src.ad_checkpoint import saved_residuals
from jax.ad_checkpoint import checkpoint_name

import jaxharvest as jh

X = jnp.array([0.3, -0.6])

WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x: loop(f, x, 1),
    "cond": lambda f: lambda x: lax.cond(x[0] < 9, f, f, x),
}


def awkward(x):
    """Sites that JAX would drop or hoist: unused, constant, and alone in a cond."""
    append(x, "unused")
    lax.cond(
        x[0] < 9, lambda: (append(2.0, "alone"), None)[1], lambda: (append(3.0, "alone"), None)[1]
    )
    return jnp.sin(x) * append(jnp.ones(2), "constant")


@pytest.mark.sample(1)
@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(WRAPPERS, repeat=2)))
def test_under_grad_each_execution_is_reaped_once(outer, inner):
    def f(x):
        return WRAPPERS[outer](lambda x: loop(WRAPPERS[inner](awkward), x, 3))(x).sum()

    want = jax.jit(jh.reap(f))(X)
    assert [leaf.size for leaf in jax.tree.leaves(want)] == [3, 6, 6]
    same(jax.jit(jh.reap(jax.grad(f)))(X), want)


def deep(x, mark=lambda h, i: append(h)):
    """Four layers, two of them in a rematerialised scan."""
    h = mark(jnp.sin(x), 0)
    layer = jax.checkpoint(lambda h, i: (mark(jnp.sin(h) + h[::-1], i) ** 2, None))
    h, _ = lax.scan(layer, h, jnp.arange(1, 3))
    return jax.checkpoint(lambda h: jnp.cos(mark(h, 3)))(h).sum()


ROWS = normal(4, 2)
PLANTS = {
    "value": (0.5, lambda h, i: jnp.full(2, 0.5)),
    "rows": (ROWS, lambda h, i: ROWS[i]),
    "function": (lambda h: h * h[::-1], lambda h, i: h * h[::-1]),
    "indexed": (jh.indexed(lambda h, i: jnp.sin(h * (i + 1))), lambda h, i: jnp.sin(h * (i + 1))),
    "set": (jh.at[2, 0].set(0.7), lambda h, i: jnp.where(i == 2, h.at[0].set(0.7), h)),
    "map": (jh.at[[1, 3]].map(jnp.exp), lambda h, i: jnp.where(i % 2, jnp.exp(h), h)),
}
DERIVATIVES = {
    "grad": jax.grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (X,)),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](X),
    "jacrev": jax.jacrev,
    "grad of grad": lambda f: jax.grad(lambda x: jax.grad(f)(x) @ X),
    "jvp of grad": lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (X,)),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("kind", PLANTS)
def test_a_plant_commutes_with_derivatives(kind, derivative):
    (plant, by_hand), d = PLANTS[kind], DERIVATIVES[derivative]

    def run(x):
        inside = jh.plant(d(deep))({"h": plant}, x)
        return (
            inside,
            d(lambda x: jh.plant(deep)({"h": plant}, x))(x),
            d(lambda x: deep(x, by_hand))(x),
        )

    inside, outside, want = jax.jit(run)(X)
    same((inside, outside), (want, want), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("d", [jax.jacfwd, jax.hessian])
def test_a_plant_under_jaxs_own_vmap(d):
    plant, by_hand = PLANTS["indexed"]
    same(jh.plant(d(deep))({"h": plant}, X), d(lambda x: deep(x, by_hand))(X), rtol=1e-4)


@pytest.mark.slow
def test_two_harvests_each_address_their_own_rows_under_an_inner_grad():
    def twice(x):
        inner = jh.plant(jax.grad(deep))
        return loop(lambda x: inner({"h": jh.at[1].multiply(2.0)}, x), x, 2)

    def by_hand(x):
        for t in range(2):
            gains = jnp.array([1, 2, 3 if t == 1 else 1, 1])
            x = jax.grad(deep)(x, lambda h, i, gains=gains: h * gains[i])
        return x

    same(jh.plant(twice)({"h": jh.at[1, 2].multiply(3.0)}, X), by_hand(X), rtol=1e-4)


@pytest.mark.slow
def test_a_sow_in_a_function_plant_is_reaped_once_under_an_inner_grad():
    def spliced(f):
        return lambda x: jh.plant(f)({"h": lambda h: append(2 * h, "features") / 2}, x)

    same(jh.reap(spliced(jax.grad(deep)))(X), jh.reap(spliced(deep))(X))
    halved = {"features": lambda v: v / 2}
    same(jh.plant(spliced(jax.grad(deep)))(halved, X), jax.grad(deep)(X, lambda h, i: h / 2))


@pytest.mark.slow
def test_reaps_and_plants_can_be_differentiated():
    def by_hand(x):
        return jnp.sin(x).sum()

    same(jax.grad(lambda x: jh.reap(deep)(x)["h"][0].sum())(X), jax.grad(by_hand)(X))
    for f in (deep, lambda x, mark=None: jax.grad(deep)(x, *[mark] * bool(mark)).sum()):
        got = jax.grad(lambda m, f=f: jh.plant(f)({"h": jh.at[...].multiply(m)}, X))(ROWS)
        same(got, jax.grad(lambda m, f=f: f(X, lambda h, i: h * m[i]))(ROWS), rtol=1e-4)


def test_a_pullback_is_harvested_with_sowing():
    @jax.custom_vjp
    def spy(x):
        return x

    spy.defvjp(lambda x: (x, None), lambda _, g: (jh.sow(g, "cotangent"),))
    with jh.sowing():
        _, pullback = jax.vjp(jax.jit(lambda x: 3 * spy(jh.sow(x, "h"))), 1.0)
    same(jh.call_and_reap(pullback)(2.0), ((6,), {"cotangent": 6}))
    same(jh.plant(pullback)({"cotangent": 1.0}, 2.0), (1,))
    same(jh.plant(pullback)({"h": jh.on_grad(jnp.negative)}, 2.0), (-6,))
    with refused("'h' in the plants matches no site"):
        jh.plant(pullback)({"h": 0.0}, 2.0)


@pytest.mark.parametrize("plants", [{}, {"h": jh.at[1].add(3.0)}])
def test_a_while_under_remat_runs_once(plants):
    @jax.checkpoint
    def f(x):
        return x * jnp.sin(x * count_to(lax.stop_gradient(x)))

    harvest = jh.harvest(jax.value_and_grad(f), capacity=4)
    out, reaps = harvest(plants, 3.0)
    same(out, jax.value_and_grad(lambda x: jh.plant(f)(plants, x))(3.0), rtol=1e-5)
    same(reaps, jh.harvest(f, capacity=4)(plants, 3.0)[1])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_a_linearized_while_runs_once_and_refuses_plants_that_count(wrap):
    def f(x):
        return lax.while_loop(lambda h: h < 10, lambda h: append(h * x), x)

    def slope(x):
        return jax.linearize(wrap(f), x)[1](1.0)

    out, reaps = jh.call_and_reap(slope, capacity=4)(2.0)
    same((out, reaps["h"].values), (32, [4, 8, 16, 0]))
    same(jh.plant(slope)({"h": lambda h: 2 * h}, 2.0), 48)
    with refused("'h'", "runs a second time", "Differentiate outside"):
        jh.plant(slope)({"h": jh.at[0].add(1.0)}, 2.0)
    same(jh.plant(lambda x: jax.jvp(f, (x,), (1.0,)))({"h": jh.at[0].multiply(2.0)}, 2.0), (16, 24))


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.save_only_these_names("kept")])
def test_remat_keeps_its_policy_and_a_sow_saves_no_residual(policy):
    def f(x, mark=clobber):
        block = lambda x: jnp.sin(mark(jnp.sin(checkpoint_name(jnp.cos(x), "kept"))))  # noqa: E731
        return jax.checkpoint(block, policy=policy)(x).sum()

    def shapes(f):
        return [aval.shape for aval, _ in saved_residuals(f, X)]

    want = shapes(lambda x: f(x, lambda h: h))
    assert shapes(lambda x: jh.call_and_reap(f)(x)[0]) == want
    assert shapes(lambda x: jh.plant(f)({"h": jnp.sin}, x)) == want


@pytest.mark.sample(1)
@pytest.mark.parametrize("remat", [lambda f: f, jax.checkpoint])
@pytest.mark.parametrize("plants", [{}, {"h": jh.at[3].multiply(0.5)}])
def test_sites_cost_an_inner_grad_no_memory(remat, plants):
    w, x = normal(256, 256).astype(jnp.bfloat16), normal(8, 256)

    def loss(x, w, mark):
        # The cast is the same at each step, so JAX hoists it.
        cell = jax.jit(lambda h: jnp.tanh(mark(h @ w.astype(float))))
        return loop(remat(cell), x, 32).sum()

    ours = jh.harvest(jax.grad(lambda x, w: loss(x, w, append)), reduce=jnp.mean)
    plain = temporaries(jax.grad(lambda x, w: loss(x, w, lambda h: h)), x, w)
    assert temporaries(lambda x, w: ours(plants, x, w), x, w) <= 1.1 * plain


@pytest.mark.slow
@jitted_or_not
def test_on_grad(wrap):
    @jax.custom_vjp
    def clipped(h):
        return h

    clipped.defvjp(lambda h: (h, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    plants = {"h": jh.on_grad(lambda g: jnp.clip(g, -0.1, 0.1))}
    for d in (
        jax.value_and_grad,
        jax.jacrev,
        DERIVATIVES["grad of grad"],
        DERIVATIVES["jvp of grad"],
    ):
        want = d(lambda x: deep(x, lambda h, i: clipped(h)))(X)
        same(wrap(jh.plant(d(deep)))(plants, X), want, rtol=1e-5)
        same(wrap(d(lambda x: jh.plant(deep)(plants, x)))(X), want, rtol=1e-5)
    same(wrap(jh.harvest(deep))(plants, X), jh.call_and_reap(deep)(X))


def test_on_grad_sees_one_lane_and_may_close_over_tracers():
    def loss(xs):
        return (
            jax.vmap(lambda x: jh.sow((x, 1), "h")[0])(xs) * jnp.array([[3.0, 4.0], [0.0, 2.0]])
        ).sum()

    def gradient(norm):
        rescale = jh.on_grad(lambda g: (norm * g[0] / jnp.linalg.norm(g[0]), g[1]))
        return jh.plant(jax.grad(loss))({"h": rescale}, jnp.ones((2, 2)))

    same(jax.jit(gradient)(10.0), np.array([[6, 8], [0, 10]]))


def test_the_derivative_of_an_impure_plant_is_that_of_the_one_that_ran():
    rng = np.random.default_rng(0)
    dropout = {"h": lambda h: h * rng.integers(0, 2, 16)}

    def loss(x, times):
        for _ in range(times):
            x = append(x)
        return x.sum(), x

    gradient, out = jh.plant(jax.grad(loss, has_aux=True))(dropout, jnp.ones(16), 1)
    same(gradient, out)
    with refused("'h'", "the same each time that it is traced"):
        jh.plant(jax.grad(loss, has_aux=True))(dropout, jnp.ones(16), 2)


@pytest.mark.sample(1)
@pytest.mark.parametrize("derivative", ["grad", "jvp", "grad of grad"])
def test_the_effects_of_a_plant_are_not_repeated_for_a_derivative(derivative):
    calls, counter = [], jax.new_ref(0)
    run = jh.plant(DERIVATIVES[derivative](deep))

    def prints(h):
        jax.debug.callback(calls.append, h)
        return h

    def writes(h):
        counter[...] += 1
        return h

    run({"h": prints}, X)
    jax.effects_barrier()
    assert len(calls) == 4
    with refused("'h'", "cannot have effects (WriteEffect)"):
        jh.plant(DERIVATIVES[derivative](lambda x: append(x).sum() ** 2))({"h": writes}, X)


@pytest.mark.slow
def test_a_transposed_site_has_no_value_and_takes_no_plant():
    def f(x):
        return jax.linear_transpose(lambda y: jh.sow(2 * y, "a"), x)(jh.sow(x, "b"))

    same(jh.harvest(f, blocklist="a")({"b": lambda v: 3 * v}, 1.0), ((6,), {"b": 3}))
    same(jh.plant(f)({"b": 3.0}, 1.0), (6,))
    for run in (jh.reap(f), jh.reap(jax.jit(f)), lambda x: jh.harvest(f)({"b": 3.0}, x)):
        with refused("'a'", "`jax.linear_transpose`", "never computed", "`blocklist`"):
            run(1.0)
    assert jh.sites(f)(1.0)["a"].spec is None
    with refused("'a'", "`jax.linear_transpose`", "never computed"):
        jh.plant(f)({"*": lambda v: 3 * v}, 1.0)


def test_a_reap_of_values_that_it_never_computes_says_so():
    for inner in (lambda g: g, jax.jit, lambda g: lambda y: lax.map(g, y[None])[0]):
        linear = inner(lambda y: append(2 * y))
        with refused("'h'", "`jax.linear_transpose`", "never computed"):
            jh.reap(lambda x, linear=linear: jax.linear_transpose(linear, x)(x))(jnp.ones(()))
    with jh.sowing():
        _, pullback = jax.vjp(lambda x: jnp.sin(jh.sow(x, "a")), 1.0)
    with refused("computed inside the harvest", "a pullback's forward pass"):
        jh.reap(pullback)(1.0)


def test_the_derivative_of_an_unplanted_site_may_enter_a_solver():
    def newton(x):
        y, linear = jax.linearize(lambda x: jnp.sin(jh.sow(x, "a")), jh.sow(x, "b"))
        return jax.scipy.sparse.linalg.cg(linear, y)[0]

    same(jh.plant(newton)({"b": lambda v: 2 * v}, X), jnp.tan(2 * X), rtol=1e-4)
    with refused("'a'", "`custom_linear_solve`"):
        jh.plant(newton)({"a": lambda v: 2 * v}, X)
