"""Sites and loops inside `custom_linear_solve`, against conjugate gradients in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jitted_or_not, refused, same
from jax import lax
from jax.scipy.sparse.linalg import bicgstab, cg, gmres

import jaxharvest as jh
from jaxharvest import state

pytestmark = pytest.mark.sample(1)

A = np.float32([[4, 1, 0], [1, 3, 1], [0, 1, 2]])
B = np.float32([0.25, 0.5, 0.75])  # The newest JAX would rescale another by a power of two.
close = functools.partial(same, rtol=1e-4)


def by_hand(b, steps=3):
    """The iterates, and the vectors that are multiplied by the matrix."""
    x, r, p = 0 * b, b, b
    iterates, products = [], [x]
    for _ in range(steps):
        products.append(p)
        step = r @ r / (p @ A @ p)
        x, old, r = x + step * p, r, r - step * A @ p
        p = r + r @ r / (old @ old) * p
        iterates.append(x)
    return np.array(iterates), np.array(products)


def solve(b, a=A):
    return cg(jnp.asarray(a), b, maxiter=3)[0]


def sown(b, a=A):
    return cg(lambda v: a @ jh.sow(v, "v", mode="append"), b, maxiter=3)[0]


def rows(buffer):
    return jax.tree.leaves(buffer.values)[0][: buffer.count]


SITES = {
    "tapped": (jh.tap(solve, {"v": ":while0"}), by_hand(B)[0]),
    "sown": (sown, by_hand(B)[1]),
}
sites = pytest.mark.parametrize(("f", "want"), SITES.values(), ids=SITES)


@jitted_or_not
def test_the_iterates_of_conjugate_gradients(wrap):
    f = jh.tap(lambda b: cg(jnp.asarray(A), b)[0], ":while0")
    out, reaps = wrap(jh.call_and_reap(f, capacity=10))(B)
    close(rows(reaps[":while0"])[:3], by_hand(B)[0])
    same(out, cg(jnp.asarray(A), B)[0])


@pytest.mark.parametrize("solver", [bicgstab, gmres])
def test_other_solvers_end_at_their_result(solver):
    f = jh.tap(lambda b: solver(jnp.asarray(A), b)[0], ":while0")
    out, reaps = jh.call_and_reap(f, capacity=10)(B)
    close((out, rows(reaps[":while0"])[-1]), (np.linalg.solve(A, B),) * 2)


DERIVATIVES = {
    "grad": lambda f: jax.grad(lambda b, a: (f(b, a) ** 2).sum(), (0, 1)),
    "jvp": lambda f: lambda b, a: jax.jvp(f, (b, a), (b, a * a)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(lambda b, a: (f(b, a) ** 2).sum()), 1),
    "second": lambda f: jax.grad(lambda *xs: jax.grad(lambda b: f(b, xs[1])[0] ** 3)(xs[0])[1], 1),
}


@sites
@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
@pytest.mark.parametrize("plants", [{}, {"other": jnp.negative}], ids=["reading", "planting"])
def test_a_derivative_inside_runs_the_sites_once(f, want, derivative, plants):
    b, a = jnp.asarray(B), jnp.asarray(A)
    g = lambda b, a: (jh.sow(b, "other"), derivative(f)(b, a))[1]  # noqa: E731
    out, reaps = jh.harvest(g, capacity=10)(plants, b, a)
    close(rows(reaps["v"]), want)
    close(out, derivative(solve)(b, a))


@pytest.mark.slow
@sites
@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
def test_a_derivative_outside_is_still_that_of_the_solution(f, want, derivative):
    b, a = jnp.asarray(B), jnp.asarray(A)
    got = derivative(lambda *xs: jh.call_and_reap(f, capacity=10)(*xs)[0])(b, a)
    close(got, derivative(solve)(b, a))


@pytest.mark.slow
@sites
@pytest.mark.parametrize("inside", [True, False])
def test_each_lane_has_its_own_steps(f, want, inside):
    bs = jnp.stack([B, 0 * B])
    reap = functools.partial(jh.reap, capacity=5)
    buffer = (reap(jax.vmap(f)) if inside else jax.vmap(reap(f)))(bs)["v"]
    assert buffer.count.tolist() == [len(want), len(want) - 3]
    close(jax.tree.leaves(buffer.values)[0][0, : len(want)], want)


@sites
def test_select_and_nest(f, want):
    reaps = jax.jit(jh.reap(jh.nest(f, scope="s"), select=jh.at[1]))(B)
    close(jax.tree.leaves(reaps["s"]["v"])[0], want[1])


def halving(b):
    return lax.custom_linear_solve(
        lambda x: 2 * jh.sow(x, "unused"), b, lambda _, b: jh.sow(b / 2, "x"), symmetric=True
    )


@pytest.mark.slow
def test_only_the_solver_runs():
    same(jh.reap(halving)(B), {"x": B / 2})
    same(jh.reap(jax.grad(lambda b: halving(b).sum()))(B), {"x": B / 2})
    same(jh.plant(halving)({"x": jh.at[0].set(9.0)}, B), [9, 0.25, 0.375])
    same(jh.sweep(lambda b: halving(b).sum(), "x", axes=0)(B), [0.625, 0.5, 0.375])


def test_a_plant_has_no_derivative():
    loss, plants = lambda b: halving(b).sum(), {"x": jnp.square}
    with refused("'x'", "`custom_linear_solve`"):
        jh.plant(jax.grad(loss))(plants, B)
    with refused("'x'", "custom derivative"):
        jax.grad(lambda b: jh.plant(loss)(plants, b))(B)
    with refused("'x'", "custom derivative"):
        jh.reap_grads(loss)(B)


def test_what_would_lose_or_repeat_an_execution_is_refused():
    with refused("'x'", "transposed `custom_linear_solve`"):
        jh.reap(lambda b: jax.linear_transpose(halving, b)(b))(B)
    with refused("'x'", "cannot be cut"):
        jh.cut(halving, "x")(B)

    def scaled(b):
        return cg(lambda x: state.variable("w", lambda: 2.0) * x, b)[0].sum()

    same(state.pure(scaled)({"w": 2.0}, None, B)[0], 0.75)
    with refused("'w'", "custom derivative"):
        state.pure(jax.grad(scaled))({"w": 2.0}, None, B)

    def noisy(b):
        return cg(lambda x: (1 + jax.random.uniform(state.next_key())) * x, b)[0].sum()

    with refused("differentiated `custom_linear_solve`"):
        state.pure(jax.grad(noisy))({}, 0, B)
