"""Python numbers and NumPy arrays: the function computes what it does without `tap`, once."""

import copy
import datetime
import itertools
import json
import math
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import loop, refused, same
from jax import lax

import jaxharvest as jh

X = jnp.array([1.0, 2.0, 3.0])
TIMES = 1.7e9 + np.array([0.0, 60.0, 125.0])
BETA = 1 - 1e-8


def scoped(name, f):
    return jax.named_call(f, name=name)


def in_place(x, t):
    t -= t[0]
    first = x * t
    t[1] = 7
    t[::-1].sort()
    return first, x * t


def reused_buffer(x, _):
    buffer = np.ones(3, np.float32)
    first = x * buffer
    buffer[:] = 5
    return first + x * buffer


static = jax.jit(lambda x, rate: x * (1 - rate), static_argnums=1)

CASES = {
    "timestamps": (lambda x, t: x * (t[1] - t[0]), TIMES),
    "difference": (lambda x, t: x[1:] * np.diff(t) + x[0] * (t - t.mean()).std(), TIMES),
    "beta": (lambda x, beta: x / (1 - beta), BETA),
    "NumPy scalar": (lambda x, beta: x / (1 - beta), np.float64(BETA)),
    "no axes": (lambda x, beta: x / (1 - beta), np.array(BETA)),
    "tiny": (lambda x, eps: x * (eps * 1e50), 1e-50),
    "huge": (lambda x, big: x * (big / 1e299), np.array([1e300])),
    "overflow": (lambda x, n: x * (n * n // 10**9), np.array([100_000])),
    "in a dict": (lambda x, batch: x * (batch["t"] - batch["t"][0]), {"t": TIMES}),
    "cast": (lambda x, t: (jnp.asarray(t, int) % 100, jnp.int32(t) % 100, x + 1), TIMES),
    "cast a float": (lambda x, t: x * (jnp.array(t, int) % 100), 1.7e9 + 5),
    "math": (lambda x, beta: x * math.log(beta) * np.log1p(-beta), BETA),
    "branch": (lambda x, beta: 2 * x if beta < 1 else 3 * x, BETA),
    "float": (lambda x, r: x * (isinstance(r, float) + 2 * isinstance(r, jax.Array)), 0.5),
    "array": (lambda x, t: x * (isinstance(t, np.ndarray) + t.dtype.itemsize), TIMES),
    "weak": (lambda x, r: (x.astype(jnp.bfloat16) * (r * 2), jnp.asarray(r), r * x), 0.1),
    "NumPy's promotion": (lambda x, r: (x + 1, np.ones(2, np.float16) * r), 0.1),
    "lax": (lambda x, r: (lax.mul(x[0], r), lax.full((2,), r), jnp.full(2, r)), 0.1),
    "host results": (lambda x, t: (x + 1, t[1] - 1, t.tolist(), float(t[2]), t / 3), TIMES),
    "in place": (in_place, TIMES),
    "a buffer of its own": (reused_buffer, 0.0),
    "mask": (lambda x, keep: (x[keep], x.at[~keep].set(0)), np.array([True, False, True])),
    "counts": (lambda x, n: (jnp.repeat(x, n), jnp.split(x, n[:1]), x[n]), np.array([1, 0, 2])),
    "integers": (lambda x, n: (jnp.delete(x, n), (x / 7) ** (n[0] + 8)), np.array([1])),
    "sizes": (lambda x, n: (jnp.pad(x, n), jnp.tile(x, n), jnp.zeros(n)), np.array([1, 2])),
    "steps": (lambda x, dt: (x + 1, jnp.arange(0, 1, dt), loop(jnp.sin, x, int(1 / dt))), 0.25),
    "static": (lambda x, r: static(x, r) + static(x, r), BETA),
    "closure": (lambda x, beta: loop(lambda h: h * 1e-8 / (1 - beta), x, 2), BETA),
    "carry": (lambda x, r: lax.scan(lambda c, v: (c * v, c), r, x), 0.5),
    "mapped": (lambda x, t: jax.vmap(jnp.multiply)(x, t - t[0]), TIMES),
    "differentiated": (lambda x, r: jax.grad(lambda v: (v * x).sum())(r), 0.5),
    "rows": (lambda x, t: sum(x * (b - a) for a, b in itertools.pairwise(t)), TIMES),
    "copies": (lambda x, t: x * (copy.deepcopy(t) - pickle.loads(pickle.dumps(t))[0]), TIMES),
    "joined": (lambda x, t: x * (np.concatenate([t, t])[3:] - np.array([t[0]] * 3)), TIMES),
    "split": (lambda x, t: x * np.subtract(*np.split(t, 3)[:2]), TIMES),
    "masked": (lambda x, t: x * t.sum(), np.ma.array([1.0, 5.0], mask=[0, 1])),
    "half": (lambda x, h: x * (h * h + h), np.array([0.1], jnp.bfloat16)),
}


def exactly(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (type(a), jax.typeof(a)) == (type(b), jax.typeof(b))
        np.testing.assert_array_equal(a, b)


@pytest.mark.sample(2)
@pytest.mark.parametrize("plants", [None, {"other": 0.0}], ids=["reap", "plant elsewhere"])
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_that_of_the_plain_call(name, plants):
    f, given = CASES[name]
    ours, theirs, calls = copy.deepcopy(given), copy.deepcopy(given), []

    def counted(x, value):
        calls.append(scoped("other", jnp.sin)(x).shape)
        return scoped("s", f)(x, value)

    tapped = jh.tap(counted, ["other", "s:in"] if plants else "**")
    out = jh.plant(tapped)(plants, X, ours) if plants else jh.call_and_reap(tapped)(X, ours)[0]
    exactly(out, f(X, theirs))
    np.testing.assert_equal(ours, theirs)
    assert len(calls) == 1


def test_a_generator_is_drawn_from_once():
    def f(x, rng, scale):
        noise = rng.normal(0, scale, 3)
        return scoped("s", jnp.add)(x, noise * math.sqrt(scale))

    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    exactly(jh.call_and_reap(jh.tap(f))(X, ours, 2.0)[0], f(X, theirs, 2.0))
    assert ours.random() == theirs.random()


def test_an_error_is_raised_after_one_call():
    calls = []

    def f(x, rate):
        calls.append(json.dumps(rate) + str(datetime.timedelta(seconds=rate)))
        raise ValueError("Mine.")

    with pytest.raises(ValueError, match="Mine"):
        jh.reap(jh.tap(f))(X, 0.5)
    assert calls == ["0.50:00:00.500000"]


def elapsed(x, t):
    gaps = scoped("gaps", lambda t: t - t[0])(t)
    return scoped("scale", lambda gaps: (x * (gaps / 5)).sum())(gaps)


@pytest.mark.slow
def test_a_scope_of_the_host_is_a_site_with_the_exact_value():
    f = jh.tap(elapsed, ["gaps", "scale", "scale:in0", "gaps:sub"])
    gaps = [0, 60, 125]
    same(jh.reap(f)(X, TIMES), {"gaps": gaps, "scale": 99, "scale:in0": gaps, "gaps:sub": gaps})
    same(jh.plant(f)({"gaps": jh.at[1].set(10.0)}, X, TIMES), 79)
    same(jax.vmap(lambda v: jh.plant(f)({"gaps": v}, X, TIMES))(5 * X), [6, 12, 18])
    loss, _, grads = jh.reap_grads(f)(X, TIMES)
    same((loss, grads["gaps"]), (99, X / 5))
    effects = jh.sweep(jh.tap(elapsed), "gaps", axes=0, progress=False)(X, TIMES)
    same(effects, [99, 75, 24])


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [math.exp, lambda y: 2.0 if y > 0 else 3.0, np.asarray, lambda y: float(y + 1), np.float32],
)
@pytest.mark.parametrize("in_loop", [False, True])
def test_a_plant_that_python_would_miss_is_refused(use, in_loop):
    def f(x, rate):
        y = scoped("s", lambda: 2 * rate)()
        return (loop(lambda h: h * use(y), x, 1) if in_loop else x * use(y)).sum() + y

    same(jh.call_and_reap(jh.tap(f))(X, 0.5), (f(X, 0.5), {"s": 1}))
    with refused("'s'", __file__, "Python or NumPy goes on", "Pass a JAX array"):
        jh.plant(jh.tap(f))({"s": 0.0}, X, 0.5)
    with refused("'s'", "has no plant or gradient"):
        jh.reap_grads(jh.tap(f))(X, 0.5)


def test_a_plant_reaches_a_write_in_place_or_is_refused():
    def f(x, t, through_view):
        y = scoped("s", lambda: 2 * t)()
        target = y[:2] if through_view else y
        target += 1
        return x * y

    same(jh.plant(jh.tap(f))({"s": 3.0}, X, np.ones(3), False), 4 * X)
    with refused("'s'", "Python or NumPy goes on"):
        jh.plant(jh.tap(f))({"s": 3.0}, X, np.ones(3), True)


def through_a_view(y):
    view = y[:2]
    view += 1


WRITES = {
    "sort": lambda y: y.sort(),
    "out": lambda y: np.negative(y, out=y),
    "copyto": lambda y: np.copyto(y, 7),
    "item": lambda y: y.__setitem__(0, 7),
    "view": through_a_view,
}


def writing(write):
    def made(t):
        y = 2 * t
        write(y)
        return y

    return lambda x, t: x * scoped("s", made)(t)


@pytest.mark.parametrize("name", WRITES)
def test_a_site_holds_what_was_written_in_its_scope(name):
    f, t = writing(WRITES[name]), np.array([3.0, 1.0, 2.0])
    same(jh.call_and_reap(jh.tap(f))(X, t), (f(X, t), {"s": f(1, t)}))
    same(jh.plant(jh.tap(f))({"s": 2.0}, X, t), 2 * X)


def test_a_site_that_was_written_to_unseen_is_refused():
    f = writing(lambda y: np.asarray(y).fill(7))
    with refused("'s'", "written to where `tap` could not see"):
        jh.reap(jh.tap(f))(X, np.ones(3))


def test_a_tap_inside_another_plants_what_the_host_computes():
    def f(x, rate):
        inner = jh.tap(lambda: scoped("s", lambda: 2 * rate)() + 1, tag="inner")
        return scoped("outer", jnp.multiply)(x, jh.plant(inner, tag="inner")({"s": 3.0}))

    same(jh.reap(jh.tap(f, "outer"))(X, 0.5), {"outer": 4 * X})


def test_a_table_with_a_traced_index_is_read_unless_that_would_round_it():
    f, ids = jh.tap(scoped("s", lambda table, ids: table[ids] - table[0])), jnp.array([2])
    same(jh.reap(f)(np.float32([1, 2, 4]), ids), {"s": [3]})
    with refused("`tap` has to trace", "needs the value"):
        jh.reap(jh.tap(lambda table, ids: table[ids - 1]))(TIMES, ids)


def test_what_is_left_behind_is_a_plain_value():
    def f(box, rate):
        box.rate = scoped("s", lambda: 2 * rate)()
        log.append(rate)
        return X * box.rate

    box, log = types.SimpleNamespace(), []
    with jax.checking_leaks():
        jh.reap(jh.tap(f))(box, 0.1)
    exactly((box.rate, log[0] + 1, X * log[0]), (0.2, 1.1, X * 0.1))
    jh.plant(jh.tap(f))({"s": 3.0}, box, 0.1)
    same(box.rate, 3)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("layer", [lambda x: jnp.mean(x, 1), lambda x: x.T @ x, jax.nn.gelu])
@pytest.mark.parametrize("derive", [jax.value_and_grad, lambda f: lambda x: jax.jvp(f, (x,), (x,))])
def test_derivatives_round_as_they_do_untapped(derive, layer):
    f, first = lambda x: (scoped("s", layer)(x) ** 2).sum(), scoped("first", jnp.copy)
    x = jnp.asarray(np.random.default_rng(0).normal(size=(7, 33)), jnp.float32)
    for tapped in (derive(jh.tap(f)), jh.tap(lambda x: derive(f)(first(x)), "first")):
        jax.tree.map(np.testing.assert_array_equal, jh.call_and_reap(tapped)(x)[0], derive(f)(x))


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_inlined_functions_round_as_they_do_untapped(dtype):
    def f(x):
        with jax.named_scope("summary"):
            return jnp.mean(x, 1), jnp.linalg.norm(x, axis=1), jax.nn.silu(x), jnp.log10(abs(x))

    x = jnp.asarray(np.random.default_rng(0).normal(size=(64, 7)), dtype)
    for tapped in (jh.tap(f), jh.tap(jh.tap(f, tag="inner"))):
        jax.tree.map(np.testing.assert_array_equal, jh.call_and_reap(tapped)(x)[0], f(x))
