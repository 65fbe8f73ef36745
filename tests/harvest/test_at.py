"""`jh.at` against NumPy's own indexing of the whole reaped array."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, compilations, count_to, jitted_or_not, layers, normal, refused, same
from jax import lax
from jax.experimental import checkify

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)

SHAPE = (2, 4, 3, 3, 4)  # A vmap axis, two append axes, and a value of rank 2.


def scanned(xs):
    return jax.vmap(lambda x: lax.map(lambda x: lax.map(append, x), x))(xs)


def mixed(xs):
    def row(x):
        return jnp.stack(
            [append(x[0]), *lax.scan(lambda _, v: (_, append(v)), 0, x[1:], reverse=True)[1]]
        )

    def lane(x):
        return jnp.concatenate([lax.map(row, x[:1]), jax.jit(lambda x: lax.map(row, x))(x[1:])])

    return jax.vmap(lane)(xs)


def random_index(rng):
    block = rng.choice([(2,), (3,), (2, 3), (1,)])

    def item(size):
        low = -size
        kind = rng.choice(["all", "all", "int", "slice", "array"])
        if kind == "int":
            return rng.randrange(low, size)
        if kind == "array":
            shape = [rng.choice([n, n, 1]) for n in block][rng.randrange(len(block)) :]
            return np.reshape([rng.randrange(low, size) for _ in range(np.prod(shape))], shape)
        bounds = [rng.choice([None, rng.randrange(low, size + 2)]) for _ in range(2)]
        step = rng.choice([None, 2, -1])
        return slice(None) if kind == "all" else slice(*bounds, step)

    items = [item(size) for size in SHAPE]
    start = rng.randrange(len(items) + 1)
    stop = rng.choice([start, start + 1, len(items)])
    return (*items[:start], ..., *items[stop:]) if rng.random() < 0.5 else tuple(items)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_random_indices(seed):
    rng, xs = random.Random(seed), np.asarray(normal(*SHAPE, seed=seed))
    f, index = rng.choice([scanned, mixed]), random_index(rng)
    sizes = [rng.choice([n, n, 1]) for n in xs[index].shape]
    value = np.asarray(normal(*sizes[rng.randrange(3) :], seed=seed + 1))
    replaced, added, multiplied = xs.copy(), xs.copy(), xs.copy()
    replaced[index] = value
    np.add.at(added, index, np.broadcast_to(value, xs[index].shape))
    np.multiply.at(multiplied, index, np.broadcast_to(value, xs[index].shape))

    def run(at):
        edits = (at.set(value), at.add(value), at.multiply(value), at.map(lambda v: 0 * v + 7))
        options = {"missing": "raise" if xs[index].size else "ignore"}
        reap, plant = jh.reap(f, select={"h": at}, **options), jh.plant(f, **options)
        return reap(xs)["h"], *(plant({"h": e}, xs) for e in edits)

    sevens = xs.copy()
    sevens[index] = 7
    at = jh.at[index]
    results = jax.jit(run)(at) if rng.random() < 0.5 else jax.jit(lambda: run(at))()
    same(results, (xs[index], replaced, added, multiplied, sevens), rtol=1e-5)


def unrolled(xs):
    return jnp.stack([append(x) for x in xs])


@pytest.mark.parametrize("f", [unrolled, lambda xs: lax.map(append, xs)])
@pytest.mark.parametrize(
    "index",
    [
        np.s_[1],
        np.s_[1:, -1],
        np.s_[::2, [0, 0, 2]],
        np.s_[[2, 0, 2]],
        np.s_[[0, 2], :, [1, 3]],
        np.s_[1, :, [1, 3]],
        np.s_[np.array([True, False, True]), 1],
        np.s_[:, np.eye(3, 4, dtype=bool)],
        np.s_[[1]],
        np.s_[[-1], 0],
        np.s_[-1],
        np.s_[-2:, 0],
        np.s_[:-1],
        np.s_[::-1],
        np.s_[[-1, 0, -3], :, [1, 3, 0]],
        np.s_[jnp.array([1, 2]), np.uint8(1)],
        np.s_[range(2)],
    ],
    ids=str,
)
def test_unjitted_indices(f, index):
    xs = np.asarray(normal(3, 3, 4))
    added = xs.copy()
    np.add.at(added, index, 1)
    same(jh.reap(f, select={"h": jh.at[index]})(xs), {"h": xs[index]})
    same(jh.plant(f)({"h": jh.at[index].add(1)}, xs), added)


@pytest.mark.parametrize(
    ("index", "shape"),
    [
        (np.s_[1], (2, 3, 4)),
        (np.s_[:, 0, :, 1:], (3, 3)),
        (np.s_[:, :, :, [0, 2]], (2, 3, 2)),
        (np.s_[[0, 2], :, :, [1, 3]], (2, 3)),
        (np.s_[[[0], [2]], :, :, [0, 1, 3]], (3, 2, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("f", [unrolled, lambda xs: lax.map(append, xs)])
def test_map_and_reduce_see_the_slice_of_one_execution(f, index, shape):
    xs, seen = np.asarray(normal(3, 2, 3, 4)), set()

    def centre(v):
        seen.add(v.shape)
        return v - v.mean()

    centred, part = xs.copy(), xs[index]
    centred[index] = part - part.mean(tuple(range(-len(shape), 0)), keepdims=True)
    same(jh.plant(f)({"h": jh.at[index].map(centre)}, xs), centred)
    same(jh.reap(f, select={"h": jh.at[index]}, reduce=centre)(xs), {"h": centred[index]})
    assert seen == {shape}


@jitted_or_not
def test_map_runs_once_for_each_entry_and_edits_chain(wrap):
    plant = wrap(jh.plant(unrolled))
    same(plant({"h": jh.at[[1, 1, 2]].map(lambda v: 2 * v)}, jnp.ones(3)), [1, 4, 2])
    same(plant({"h": jh.at[:2].set(3).at[1:].multiply(2).at[0].add(1)}, jnp.ones(3)), [4, 6, 2])


@pytest.mark.slow
def test_edits_of_pytrees_and_keys():
    xs = {"a": jnp.ones((3, 2)), "b": jnp.ones(3, int)}
    f = lambda xs: lax.map(append, xs)  # noqa: E731
    same(jh.plant(f)({"h": jh.at[1].set(0)}, xs), {"a": [[1, 1], [0, 0], [1, 1]], "b": [1, 0, 1]})
    same(jh.plant(f)({"h": jh.at[2].add({"a": [1, 2], "b": 5})}, xs)["a"][2], [2, 3])
    same(jh.reap(f, select={"h": jh.at[0]})(xs), {"h": {"a": [1, 1], "b": 1}})
    with refused("'h'", "differ in rank"):
        jh.reap(f, select={"h": jh.at[..., 0]})(xs)
    keys, key = jax.random.split(jax.random.key(0), 3), jax.random.key(9)
    assert (jh.plant(f)({"h": jh.at[[1]].set(key)}, keys) == keys.at[1].set(key)).all()
    assert jh.reap(f, select={"h": jh.at[2]})(keys)["h"] == keys[2]
    with refused("'h'", "needs numbers"):
        jh.plant(f)({"h": jh.at[1].add(key)}, keys)


def test_an_edit_in_a_while_loop_needs_no_capacity():
    same(jh.plant(count_to)({"h": jh.at[1].add(10)}, 5), 12)
    same(jh.plant(count_to)({"h": jh.at[1:3].add([2, 4])}, 5), 9)
    same(jh.plant(count_to)({"h": jh.at[50].add(10, mode="drop")}, 5), 5)
    with refused("'h'", "does not broadcast to the [?]"):
        jh.plant(count_to)({"h": jh.at[1:].add([2, 4])}, 5)


def test_one_program_serves_every_index():
    plant, x = jax.jit(jh.plant(layers)), jnp.zeros(2)
    plant({"h": jh.at[0, 0].set(0.0)}, x)
    with compilations() as events:
        outs = tuple(plant({"h": jh.at[i, j].set(9.0)}, x) for i in range(3) for j in range(2))
    assert not events
    same(outs, ([11, 3], [3, 11], [10, 3], [3, 10], [9, 3], [3, 9]))


@pytest.mark.parametrize(
    "index",
    [np.s_[3, 0], np.s_[-4, 0], np.s_[0, 2], np.s_[0, -3], np.s_[[3], [0]], np.s_[[0], [2]]],
)
@pytest.mark.parametrize("op", ["set", "add", "multiply", "map"])
def test_a_traced_index_out_of_range_gives_nan_unless_it_is_dropped(op, index):
    edit = functools.partial(getattr(jh.at[index], op), jnp.negative if op == "map" else 7.0)
    plant = checkify.checkify(jax.jit(jh.plant(layers)))
    error, out = plant({"h": edit()}, jnp.zeros(2))
    same(out, [np.nan, np.nan])
    assert "Site 'h'" in error.get()
    assert "out of range" in error.get()
    error, out = plant({"h": edit(mode="drop")}, jnp.zeros(2))
    same(out, [3, 3])
    assert error.get() is None
    same(jh.plant(layers)({"h": edit(mode="drop")}, jnp.zeros(2)), [3, 3])


@pytest.mark.slow
def test_checkify_passes_an_index_in_range_and_the_check_has_no_effect():
    def f(i):
        edit = jh.at[i, i].set(0.0).at[jnp.stack([i, i]), jnp.stack([0, i])].add(1.0)
        return jh.harvest(layers, select={"h": jh.at[i]})({"h": edit}, jnp.zeros(2))

    assert checkify.checkify(f, checkify.all_checks)(1)[0].get() is None
    assert checkify.checkify(jax.vmap(f))(jnp.array([1, 5]))[0].get() is not None
    assert not jax.make_jaxpr(f)(1).effects


@pytest.mark.parametrize(
    ("at", "phrases"),
    [
        (jh.at[3], ["jh.at[3] is out of range on axis 0", "[3, 2]"]),
        (jh.at[[0, 2**40]], ["out of range on axis 0"]),
        (jh.at[0, 2], ["out of range on axis 1"]),
        (jh.at[0, -3], ["out of range on axis 1"]),
        (jh.at[-4], ["jh.at[-4] is out of range on axis 0"]),
        (jh.at[3:], ["jh.at[3:] selects nothing of the reaped shape [3, 2]"]),
        (jh.at[:-3], ["selects nothing"]),
        (jh.at[:, 2:], ["selects nothing"]),
        (jh.at[[False] * 3], ["selects nothing"]),
        (jh.at[[]], ["selects nothing"]),
        (jh.at[np.nonzero(np.zeros((3, 2)))], ["selects nothing"]),
        (jh.at[0, 0, 0], ["3 indices", "only 2 axes"]),
        (jh.at[[0, 1], [0, 1, 0]], ["do not broadcast"]),
        (jh.at[[True, False]], ["a mask of size 2 does not fit axis 0"]),
    ],
    ids=str,
)
def test_a_bad_index_is_refused(at, phrases):
    with refused("Site 'h' (sown at ", *phrases):
        jax.jit(lambda x: jh.plant(layers)({"h": at.set(0.0)}, x))(jnp.zeros(2))
    with refused("Site 'h' (sown at ", *phrases):
        jh.reap(layers, select={"h": at})(jnp.zeros(2))


@pytest.mark.parametrize("shape", [(3,), (2, 2), (4, 2), (1, 3, 2)])
def test_a_value_that_does_not_fit_the_slice_is_refused(shape):
    with refused("'h'", f"shape {list(shape)}", "does not broadcast"):
        jh.plant(layers)({"h": jh.at[:].set(np.ones(shape))}, jnp.zeros(2))


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: jh.at[0.5], "takes integers"),
        (lambda: jh.at[None], "takes integers"),
        (lambda: jh.at["a"], "takes integers"),
        (lambda: jh.at[True], "takes integers"),
        (lambda: jh.at[..., ...], "only one `...`"),
        (lambda: jh.at[::0], "cannot be zero"),
        (lambda: jh.at[0].set(0, mode="clip"), "must be None or 'drop'"),
        (lambda: jh.at[0].map(1.0), "takes a function"),
        (lambda: jax.jit(lambda i: jh.at[i:])(1), "start + jnp.arange(size)"),
        (lambda: jax.jit(lambda m: jh.at[m])(jnp.ones(2, bool)), "traced mask"),
    ],
)
def test_what_is_no_index_is_refused(make, phrase):
    with refused(phrase):
        make()


@pytest.mark.parametrize(
    "index", [np.s_[:, :], np.s_[[0, 2, 0], [1, 1, 1]], np.s_[[1, 1]]], ids=str
)
def test_a_mask_can_be_learnt(index):
    xs = normal(3, 2)

    def by_hand(mask):
        out = xs
        for place, m in zip(np.arange(6).reshape(3, 2)[index].ravel(), mask.ravel(), strict=True):
            out = out * jnp.where(jnp.arange(6).reshape(3, 2) == place, m, 1)
        return jnp.sin(out).sum()

    def planted(mask):
        return jnp.sin(
            jh.plant(lambda: lax.map(append, xs))({"h": jh.at[index].multiply(mask)})
        ).sum()

    mask = normal(*np.asarray(xs)[index].shape, seed=1).at[0].set(0)
    same(jax.grad(planted)(mask), jax.grad(by_hand)(mask))


def test_map_leaks_no_nan_gradient_from_other_executions():
    def loss(xs):
        return jh.plant(lambda: lax.map(append, xs))({"h": jh.at[1].map(jnp.sqrt)}).sum()

    same(jax.grad(loss)(jnp.array([0.0, 4.0])), [1, 0.25])


def test_edits_can_be_vmapped():
    edits = jax.vmap(lambda i: jh.at[i].set(10.0 * i))(jnp.arange(3))
    same(jax.vmap(jh.plant(layers), (0, None))({"h": edits}, 0.0), [2, 11, 20])
