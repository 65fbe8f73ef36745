"""Free when unused, and as if by hand: compared on compiled programs, never on time."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, compilations, count_to, normal, operations, same, temporaries
from jax import lax

import jaxharvest as jh

WEIGHTS, X = normal(16, 32, 32) / 6, normal(64, 32, seed=1)


def layer(h, w):
    return jnp.tanh(h @ w)


def model(ws, x, mark=append):
    return lax.scan(lambda h, w: (mark(layer(h, w)), None), x, ws)[0]


def by_hand(keep):
    return lambda ws, x: lax.scan(lambda h, w: (y := layer(h, w), keep(y)), x, ws)


def lowered(f):
    return jax.jit(lambda *args: f(*args)).lower(WEIGHTS, X).as_text()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.grad(lambda ws, x: jax.checkpoint(f)(ws, x).sum()),
        lambda f: jax.vmap(f, (None, 0)),
    ],
)
def test_an_unused_sow_leaves_the_same_program_as_none(transform):
    jh.reap(model)(WEIGHTS, X)  # So that the hooks are installed.
    plain = lowered(transform(lambda ws, x: model(ws, x, lambda h: h)))
    assert lowered(transform(jh.nest(model, scope="s"))) == plain
    other_tag = jh.call_and_reap(transform(model), tag="other", missing="ignore")
    assert lowered(lambda *args: other_tag(*args)[0]) == plain


def test_a_site_that_is_filtered_out_compiles_to_nothing():
    reap = jh.call_and_reap(model, blocklist="h")
    assert operations(reap, WEIGHTS, X) == operations(model, WEIGHTS, X)
    assert not jax.make_jaxpr(reap)(WEIGHTS, X).effects


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("options", "keep"),
    [
        ({}, lambda h: h),
        ({"reduce": jnp.mean}, jnp.mean),
        ({"select": {"h": jh.at[:, -1]}}, lambda h: h[-1]),
    ],
)
@pytest.mark.parametrize("f", [model, jax.jit(model)])
def test_append_in_a_scan_compiles_as_scan_outputs_do(f, options, keep):
    ours = jh.call_and_reap(f, **options)
    assert operations(ours, WEIGHTS, X) == operations(by_hand(keep), WEIGHTS, X)
    assert temporaries(ours, WEIGHTS, X) == temporaries(by_hand(keep), WEIGHTS, X)


def test_rows_of_a_plant_compile_as_scan_inputs_do():
    def hand(rows):
        return lax.scan(lambda h, row: (h * row, None), X, rows)[0].sum()

    def ours(rows):
        f = lambda: lax.scan(lambda h, _: (h * append(h), None), X, length=16)[0].sum()  # noqa: E731
        return jh.plant(f)({"h": rows})

    rows = normal(16, 64, 32)
    assert operations(ours, rows) == operations(hand, rows)
    assert operations(jax.grad(ours), rows) == operations(jax.grad(hand), rows)


@pytest.mark.slow
def test_selecting_a_layer_keeps_no_other():
    def hand(ws, x):
        def step(carry, w):
            i, h, kept = carry
            h = layer(h, w)
            return (i + 1, h, jnp.where(i == 5, h, kept)), None

        return lax.scan(step, (0, x, jnp.zeros_like(x)), ws)[0][1:]

    ours = jh.call_and_reap(model, select={"h": jh.at[5]})
    same(tuple(jax.tree.leaves(ours(WEIGHTS, X))), hand(WEIGHTS, X))
    assert temporaries(ours, WEIGHTS, X) <= temporaries(hand, WEIGHTS, X) < 4 * X.nbytes
    some = jh.call_and_reap(model, select={"h": jh.at[2:6:2]})
    assert temporaries(some, WEIGHTS, X) < 4 * X.nbytes


def test_a_jitted_layer_is_rewritten_once_however_often_it_is_called():
    step = jax.jit(lambda h: append(h + 1))

    def f(x):
        return [step(x) for _ in range(5)]

    jaxpr = jax.make_jaxpr(lambda x: jh.harvest(f)({"h": jh.at[2].set(0.0)}, x))(X)
    bodies = [e.params["jaxpr"] for e in jaxpr.eqns if e.params.get("name") == "<lambda>"]
    assert len(bodies) == 5
    assert len(set(map(id, bodies))) == 1


def body(h, w):
    return append(layer(h, w)), None


def scan(ws, x):
    return lax.scan(body, x, ws)[0]


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))

CALLS = {
    "reap": lambda f, i: jh.reap(f)(WEIGHTS, X),
    "select": lambda f, i: jh.reap(f, select={"h": jh.at[i]})(WEIGHTS, X),
    "fresh reduce": lambda f, i: jh.reap(f, reduce=lambda h: h.std(), allowlist=lambda _: True)(
        WEIGHTS, X
    ),
    "value": lambda f, i: jh.plant(f)({"h": float(i)}, WEIGHTS, X),
    "edit": lambda f, i: jh.plant(f)({"h": jh.at[i, :, np.array([i, 5])].add(0.5 * i)}, WEIGHTS, X),
    "fresh function": lambda f, i: jh.plant(f)(
        {"h": lambda h, v=X + i: jax.nn.relu(h) + v}, WEIGHTS, X
    ),
    "Python number": lambda f, i: jh.plant(f)({"h": lambda h: (0.5 + i) * h + i}, WEIGHTS, X),
    "fresh custom rule": lambda f, i: jh.plant(f)({"h": lambda h: straight_through(h)}, WEIGHTS, X),
    "nest": lambda f, i: jh.reap(jh.nest(f, scope="s"))(WEIGHTS, X),
    "vmap": lambda f, i: jh.reap(jax.vmap(f, (None, 0)))(WEIGHTS, X),
    "grad": lambda f, i: jax.grad(
        lambda m: jh.plant(f)({"h": lambda h: jax.nn.relu(h) * m}, WEIGHTS, X).sum()
    )(1.0 * i),
    "inner grad": lambda f, i: jh.reap(jax.grad(lambda ws: f(ws, X).sum()))(WEIGHTS),
    "reap_grads": lambda f, i: jh.reap_grads(lambda: f(WEIGHTS, X).sum())(),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "f", [scan, jax.jit(scan), jax.checkpoint(scan)], ids=["scan", "jit", "remat"]
)
def test_repeated_unjitted_calls_compile_no_more_than_plain_ones(f, call):
    def second_call(run):
        run(0)
        with compilations() as events:
            run(1)
        return len(events)

    # JAX itself compiles an un-jitted scan again for each gradient.
    plain = jax.grad(lambda x: f(WEIGHTS, x).sum()) if "grad" in call else lambda x: f(WEIGHTS, x)
    assert second_call(lambda i: CALLS[call](f, i)) <= second_call(lambda i: plain(X))


def test_a_reduce_that_picks_another_token_does_not_compile_again():
    f, logits = jax.jit(lambda x: append(2 * x)), normal(2, 300)
    jh.reap(f, reduce=lambda z: z[:, 3])(logits)
    with compilations() as events:
        got = jh.reap(f, reduce=lambda z: z[:, 40])(logits)
    assert not events
    same(got, {"h": 2 * logits[None, :, 40]})


def test_repeated_calls_add_no_cache_entries_to_a_jit():
    f = jax.jit(lambda n: count_to(n))
    sizes = {jh.reap(f, capacity=2)(3) and f._cache_size() for _ in range(5)}
    assert len(sizes) == 1


@pytest.mark.slow
def test_what_a_function_closed_over_is_freed_with_it():
    def run():
        big, plant = jnp.ones(1000) * 2, jnp.ones(1000) * 3
        f = jax.jit(lambda x: lax.fori_loop(0, 2, lambda _, h: append(h * big), x))
        jh.harvest(f)({"h": lambda h: h + plant}, jnp.ones(1000))
        return weakref.ref(big), weakref.ref(plant)

    refs = run()
    for _ in range(3):  # Each cache that lets go frees the key of the next.
        gc.collect()
    assert [ref() for ref in refs] == [None, None]
