"""Long index arrays and long chains of edits, which are searched and not compared at each step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, count_to, normal, refused, same
from jax import lax

import jaxharvest as jh

N = 200
RNG = np.random.default_rng(0)
ROWS, COLUMNS = RNG.integers(-N, N, 300), RNG.integers(3, size=300)
INDICES = {
    "rows": np.s_[ROWS],
    "pairs": np.s_[ROWS, COLUMNS],
    "windows": np.s_[ROWS.reshape(100, 3), 1:],
    "rows by columns": np.s_[ROWS[:, None], [2, 0]],
    "one crowded row": np.s_[np.where(np.arange(300) < 40, 7, ROWS), COLUMNS],
}
traced_or_not = pytest.mark.parametrize("traced", [False, True])


def scanned(xs):
    return lax.map(append, xs)


def unrolled(xs):
    return jnp.stack([append(x) for x in xs])


def call(run, given, traced):
    return jax.jit(run)(given) if traced else jax.jit(lambda: run(given))()


@pytest.mark.slow
@pytest.mark.sample(1)
@traced_or_not
@pytest.mark.parametrize("name", INDICES)
def test_a_long_index_array(name, traced):
    xs, index = np.asarray(normal(N, 3)), INDICES[name]
    index = index if traced else jax.tree.map(lambda i: i % N if np.ndim(i) else i, index)
    value = np.asarray(normal(*xs[index].shape, seed=1))
    replaced, added, doubled = xs.copy(), xs.copy(), xs.copy()
    replaced[index] = value
    np.add.at(added, index, value)
    np.multiply.at(doubled, index, 2)

    def run(at):
        edits = at.set(value), at.add(value), at.map(lambda v: 2 * v)
        planted = (jh.plant(scanned)({"h": edit}, xs) for edit in edits)
        return jh.reap(scanned, select=at)(xs)["h"], *planted

    same(call(run, jh.at[index], traced), (xs[index], replaced, added, doubled), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("traced", "crowd"), [(False, 0), (True, 0), (True, 40), (True, 250)])
def test_derivatives_through_a_long_index_array(traced, crowd):
    rows = np.where(np.arange(300) < crowd, N - 1, ROWS % N)  # Each picks a loop of another length.
    xs, gains, index = normal(N, 3), normal(300, seed=1), (rows, COLUMNS)

    def ours(at, xs, gains):
        out, reaps = jh.harvest(scanned, select=at)({"h": at.add(gains)}, xs)
        return jnp.sin(out).sum() + (gains * reaps["h"]).sum()

    def by_hand(xs, gains):
        out = xs.at[index].add(gains)
        return jnp.sin(out).sum() + (gains * out[index]).sum()

    got = call(lambda at: jax.grad(ours, (1, 2))(at, xs, gains), jh.at[index], traced)
    same(got, jax.grad(by_hand, (0, 1))(xs, gains), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("crowd", [0, 250])
def test_second_derivatives_of_many_traced_elements(crowd):
    index, xs = (np.where(np.arange(300) < crowd, N - 1, ROWS % N), COLUMNS), normal(N, 3)

    def twice(pick):
        return jax.jvp(jax.grad(lambda xs: jnp.sin(pick(xs)).sum()), (xs,), (xs,))

    got = jax.jit(lambda at: twice(lambda xs: jh.reap(scanned, select=at)(xs)["h"]))(jh.at[index])
    same(got, twice(lambda xs: xs[index]), 1e-4)


@pytest.mark.slow
def test_the_gradient_of_many_traced_rows():
    loss = lambda at, xs: jh.reap(scanned, select=at)(xs)["h"].sum()  # noqa: E731
    same(jax.jit(jax.grad(loss, 1))(jh.at[ROWS], jnp.ones(N)), np.bincount(ROWS % N, minlength=N))


@pytest.mark.slow
def test_a_long_index_array_in_a_while_loop():
    rows = np.arange(N)[::-1]
    same(jh.reap(count_to, select=jh.at[rows])(N), {"h": rows + 1})
    same(jh.plant(count_to)({"h": jh.at[rows].add(0)}, N), N)
    with refused("a step that never ran"):
        jh.plant(count_to)({"h": jh.at[rows].add(0)}, N - 1)


def chain(count, rows, ops):
    """An edit, and what NumPy makes of it."""
    rng, edit, want = np.random.default_rng(0), jh, np.ones((rows, 2))
    for i in range(count):
        op, row, value = ops[i % len(ops)], int(rng.integers(rows)), rng.uniform(0.5, 1.5)
        index = (row, i % 2) if i % 3 else row
        edit = getattr(edit.at[index], op)(jnp.sin if op == "map" else value)
        old = want[index]
        want[index] = dict(set=value, add=old + value, multiply=old * value, map=np.sin(old))[op]
    return edit, want


@pytest.mark.slow
@traced_or_not
@pytest.mark.parametrize(
    "f", [scanned, unrolled, lambda xs: jnp.stack([*map(jax.jit(append), xs)])]
)
@pytest.mark.parametrize("ops", [("set", "add", "multiply"), ("add",) * 18 + ("map", "set")])
def test_a_long_chain_keeps_its_order(ops, f, traced):
    edit, want = chain(40, 6, ops)
    same(call(lambda edit: jh.plant(f)({"h": edit}, jnp.ones((6, 2))), edit, traced), want, 1e-5)


@pytest.mark.slow
@traced_or_not
def test_a_gradient_through_a_long_chain(traced):
    (edit, gains), xs = chain(20, 4, ["multiply"]), jnp.ones((4, 2))
    loss = lambda xs: unrolled(xs).sum()  # noqa: E731
    for run in (jh.plant(jax.grad(loss)), jax.grad(jh.plant(loss), 1)):
        same(call(lambda edit, run=run: run({"h": edit}, xs), edit, traced), gains, 1e-5)


def size(jaxpr):
    """How many operands its equations have. A `jit` that is called often counts once."""
    seen, pending, total = set(), [jaxpr.jaxpr], 0
    while pending:
        if id(inner := pending.pop()) not in seen:
            seen.add(id(inner))
            total += sum(len(eqn.invars) for eqn in inner.eqns)
            pending += jax.extend.core.subjaxprs(inner)
    return total


@traced_or_not
@pytest.mark.parametrize("layer", [append, jax.jit(append)])
def test_a_chain_in_a_python_loop_adds_to_the_program_linearly(layer, traced):
    def program(n):
        edit = functools.reduce(lambda edit, i: edit.at[i].add(1.0), range(n), jh)
        run = jh.plant(lambda x: functools.reduce(lambda x, _: layer(x), range(n), x))
        if traced:
            return jax.make_jaxpr(run)({"h": edit}, 0.0)
        return jax.make_jaxpr(lambda x: run({"h": edit}, x))(0.0)

    assert size(program(80)) < 4.5 * size(program(20))
