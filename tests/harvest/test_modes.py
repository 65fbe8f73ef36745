import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, count_to, jitted_or_not, loop, refused, same
from jax import lax

import jaxharvest as jh


def step(x):
    return append(x + 1)


def repeat(f, x, times):
    for _ in range(times):
        x = f(x)
    return x


LAYOUTS = {
    "one sow": (step, (1,)),
    "Python loop": (lambda x: repeat(step, x, 4), (4,)),
    "scan": (lambda x: loop(step, x, 4), (4,)),
    "fori": (lambda x: lax.fori_loop(0, 4, lambda _, x: step(x), x), (4,)),
    "unrolled scan": (lambda x: loop(step, x, 5, unroll=2), (5,)),
    "scan of scans": (lambda x: loop(lambda x: loop(step, x, 4), x, 2), (2, 4)),
    "scan of Python loops": (lambda x: loop(lambda x: repeat(step, x, 4), x, 2), (2, 4)),
    "scan of one-step scans": (lambda x: loop(lambda x: loop(step, x, 1), x, 2), (2, 1)),
    "Python loop of scans": (lambda x: repeat(lambda x: loop(step, x, 4), x, 2), (8,)),
    "scan, sow, scan": (lambda x: loop(step, step(loop(step, x, 3)), 5), (9,)),
    "scan of jit": (lambda x: loop(jax.jit(step), x, 3), (3,)),
    "scan of cond": (lambda x: loop(lambda x: lax.cond(x > 1, step, step, x), x, 3), (3,)),
    "empty scan": (lambda x: loop(step, x, 0), (0,)),
    "scan of empty scans": (lambda x: loop(lambda x: loop(step, x, 0), x, 2), (2, 0)),
    "cond of empty scan": (lambda x: lax.cond(x > 0, lambda: loop(step, x, 0), lambda: x), (0,)),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", LAYOUTS)
@jitted_or_not
def test_append_layout(wrap, name):
    f, shape = LAYOUTS[name]
    rows = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    same(wrap(jh.reap(f))(0.0), {"h": rows})
    assert jh.sites(f)(0.0)["h"].spec.shape == shape
    edited = wrap(jh.harvest(f))({"h": jh.at[...].set(10 * rows)}, 0.0)
    same(edited, (10 * rows.size, {"h": 10 * rows}))
    same(wrap(jh.plant(f))({"h": 10 * rows}, 0.0), 10 * rows.size)


def test_a_reversed_scan_appends_in_index_order_and_clobbers_in_time():
    def f(xs):
        return lax.scan(lambda c, x: (clobber(append(c + x), "last"), None), 0, xs, reverse=True)

    same(jh.reap(f)(jnp.array([1, 2, 3])), {"h": [6, 5, 3], "last": 6})


@jitted_or_not
def test_clobber_keeps_the_last_execution_that_ran(wrap):
    def f(n):
        lax.cond(n > 0, lambda: clobber(1), lambda: 0)
        loop(lambda x: clobber(100), 0, 0)
        count_to(n - 1, lambda i: clobber(10 * i) // 10)

    assert [int(wrap(jh.reap(f))(n)["h"]) for n in range(4)] == [0, 1, 10, 20]


def test_a_key_that_never_ran_is_zeros():
    key = jh.reap(lambda k: loop(clobber, k, 0))(jax.random.key(5))["h"]
    same(jax.random.key_data(key), [0, 0])


def test_branches_count_as_one_execution():
    def f(i):
        return lax.switch(i, [lambda k=k: jh.sow(k * 1.0, "h") for k in range(3)])

    same(tuple(jh.reap(f)(i)["h"] for i in range(3)), (0, 1, 2))


def test_platform_dependent_branches_are_kept():
    def f(x):
        return lax.platform_dependent(
            x, cpu=lambda x: jh.sow(x, "h"), default=lambda x: jh.sow(-x, "h")
        )

    assert "branches_platforms" in str(jax.make_jaxpr(jh.reap(f))(1.0))
    same(jax.jit(jh.reap(f))(1.0), {"h": 1})


def test_the_condition_of_a_while_runs_once_more_than_its_body():
    def f(n):
        return lax.while_loop(lambda i: append(i, "test") < n, lambda i: append(i + 1, "body"), 0)

    reaps = jh.reap(f, capacity=4)(2)
    same((reaps["test"].values, reaps["test"].count), ([0, 1, 2, 0], 3))
    same((reaps["body"].values, reaps["body"].count), ([1, 2, 0, 0], 2))
    same(jh.plant(f)({"test": jh.at[3].set(99)}, 10), 3)


def test_an_inner_harvest_leaves_a_condition_as_an_outer_one_expects():
    def mark(i):
        return jh.sow(clobber(i), "o", tag="outer", mode="append")

    def f(n):
        return lax.while_loop(lambda i: mark(i) < n, lambda i: mark(i + 1), 0)

    direct = jh.reap(f, tag="outer", capacity=6)(2)["o"]
    same(direct.steps, [[0, 0], [0, 1], [1, 0], [1, 1], [2, 0], [-1, -1]])
    same(jh.reap(jh.reap(f), tag="outer", capacity=6)(2)["o"], direct)


@pytest.mark.parametrize(
    ("f", "phrases"),
    [
        (lambda x: repeat(lambda x: jh.sow(x, "h"), x, 2), ["runs again", "'append'", "'clobber'"]),
        (lambda x: loop(lambda x: jh.sow(x, "h"), x, 1), ["in a loop", "'append'", "`jh.nest`"]),
        (lambda x: count_to(3, lambda i: jh.sow(i, "h")), ["in a loop"]),
        (lambda x: lax.cond(x > 0, lambda: jh.sow(x, "h"), lambda: x), ["only some branches"]),
        (lambda x: clobber(append(x)), ["mode 'append', but 'clobber'", "One name has one mode"]),
        (lambda x: count_to(3), ["depends on data", "`capacity=n`"]),
        (lambda x: lax.cond(x > 0, step, lambda x: x, x), ["append unequally", "`capacity=n`"]),
        (lambda x: (append(x), append(jnp.ones(2))), ["float32[]", "float32[2]", "`jh.nest`"]),
        (lambda x: (clobber(x), clobber(1)), ["float32[]", "int32[]"]),
        (lambda x: (append(x), append((x,))), ["(float32[],)"]),
        (lambda x: step(loop(lambda x: step(step(x)), x, 2)), ["inner append axes", "[2] and []"]),
        (lambda x: (append(x), jax.vmap(append)(jnp.ones(2))), ["under the maps"]),
    ],
)
@jitted_or_not
def test_what_cannot_be_reaped_is_refused(wrap, f, phrases):
    with refused("Site 'h' (sown at ", ".py:", *phrases):
        wrap(jh.reap(f))(1.0)
    same(wrap(jh.reap(f, blocklist="h"))(1.0), {})


def test_the_rules_bind_only_names_that_are_reaped_or_planted():
    def f(x):
        return jh.sow(jh.sow(jh.sow(x, "twice"), "twice"), "once")

    same(jh.plant(f)({"once": 2.0}, 1.0), 2)
    with refused("'twice'", "strict"):
        jh.plant(f)({"twice": 2.0}, 1.0)


def test_reduce_can_make_executions_alike():
    def f():
        append(jnp.ones(2))
        jax.jit(lambda: (append(jnp.ones((2, 3), int)), append({"a": jnp.ones(4)})))()

    total = lambda v: sum(leaf.sum(dtype=float) for leaf in jax.tree.leaves(v))  # noqa: E731
    same(jh.reap(f, reduce=total)(), {"h": [2, 6, 4]})


def test_control_flow_nests_30_deep_and_each_body_is_traced_once():
    traced = []

    def custom(f):
        g = jax.custom_jvp(f)
        g.defjvp(lambda xs, dots: (g(*xs), dots[0]))
        return g

    def level(depth):
        def body(x):
            traced.append(depth)
            return level(depth + 1)(x) if depth < 30 else step(x)

        return [
            jax.jit(body),
            lambda x: loop(body, x, 1),
            jax.checkpoint(body),
            lambda x: lax.cond(x < 5, body, lambda x: x, x),
            custom(body),
            lambda x: lax.while_loop(lambda y: y == x, body, x),
        ][depth % 6]

    out, reaps = jax.jit(jh.harvest(level(0), capacity=2))(
        {"h": jh.at[...].add(1.0)}, jnp.float32(0)
    )
    same((out, reaps["h"].values, reaps["h"].count), (2, [2, 0], 1))
    assert traced == list(range(31))


@pytest.mark.slow
@jitted_or_not
def test_a_long_python_loop(wrap):
    rows = np.arange(300.0)
    f = wrap(jh.harvest(lambda: [append(jnp.zeros(())) for _ in rows]))
    same(f({"h": jh.at[:].add(rows)})[1], {"h": rows})


def test_a_site_in_an_unknown_primitive_is_refused():
    opaque_p = jax.extend.core.Primitive("opaque")
    opaque_p.def_abstract_eval(lambda x, bodies: x)

    def f(x):
        return opaque_p.bind(x, bodies=(("name", jax.make_jaxpr(step)(x)),))

    for g in (f, jax.jit(f), jh.nest(f, scope="s")):
        with refused("Site 'h' (sown at ", "inside `opaque`", "Move it outside"):
            jh.reap(g)(1.0)
