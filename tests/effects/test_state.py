"""Variables, against the same bookkeeping by hand."""

import concurrent.futures
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    append,
    compilations,
    count_to,
    jitted_or_not,
    loop,
    normal,
    operations,
    refused,
    same,
    temporaries,
)
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxharvest as jh
from jaxharvest import state


def add(x):
    """Adds `x` to a variable, and returns `x`."""
    state.assign("sum", state.variable("sum", jnp.zeros, ()) + x)
    return x


def weight(x):
    return x * state.variable("w", lambda: 3.0)


def fresh(f):
    return lambda *args: f(*args)


PROGRAMS = {
    "calls": (lambda x: add(add(x) + 1), 3),
    "jit": (lambda x: jax.jit(add)(jax.jit(add)(x)), 2),
    "scan": (lambda x: loop(lambda x: add(x) + 1, x, 3), 6),
    "reverse": (
        lambda x: lax.scan(lambda c, y: (add(c) * y, None), x, jnp.arange(3.0), reverse=True)[0],
        5,
    ),
    "empty": (lambda x: loop(add, x, 0), 0),
    "while": (lambda x: count_to(4 * x, add), 10),
    "never": (lambda x: count_to(-x, add), 0),
    "condition": (lambda x: lax.while_loop(lambda x: add(x) < 3, lambda x: x + 1, x), 6),
    "taken": (lambda x: lax.cond(x > 0, add, jnp.sin, x), 1),
    "untaken": (lambda x: lax.cond(x > 0, jnp.sin, add, x), 0),
    "remat": (lambda x: jax.grad(jax.checkpoint(lambda x: jnp.sin(loop(add, x, 2))))(x), 2),
    "grad": (lambda x: jax.grad(lambda x: loop(lambda x: 2 * add(x), x, 3))(x), 7),
    "hessian": (lambda x: jax.hessian(lambda x: add(x) ** 3)(x), 1),
    "invariant": (lambda x: jax.grad(lambda y: loop(lambda y: y * add(x), y, 3))(x), 3),
    "jvp of while": (
        lambda x: jax.jvp(
            lambda x: lax.while_loop(lambda x: x < 3, lambda x: add(x) + 1, x), (x,), (x,)
        )[0],
        3,
    ),
    "vmap": (lambda x: jax.vmap(lambda y: y * add(x))(jnp.ones(3)).sum(), 1),
    "pmean": (
        lambda x: jax.vmap(lambda y: add(lax.pmean(y, "i")), axis_name="i")(x * jnp.arange(3.0))[0],
        1,
    ),
    "custom": (lambda x: custom(add)(x), 1),
    "tap": (lambda x: jh.reap(jh.tap(jax.named_scope("s")(lambda x: 2 * add(x))))(x)["s"], 1),
    "exclusive": (lambda x: jh.reap(lambda x: append(add(x)), exclusive=True)(x)["h"], 1),
    "reap_grads": (
        lambda x: jh.reap_grads(lambda x: loop(lambda x: append(add(x)), x, 2))(x)[0],
        2,
    ),
}


def custom(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, ct: (ct,))
    return g


@pytest.mark.sample(2)
@jitted_or_not
@pytest.mark.parametrize("name", PROGRAMS)
def test_assignments_run_once_each(name, wrap):
    f, total = PROGRAMS[name]
    run = wrap(state.pure(f))
    for start in ({}, {"sum": 10.0, "other": [np.ones(2)]}, {}):
        _, after = run(start, None, jnp.array(1.0))
        same(after["sum"], start.get("sum", 0) + total)
        assert after.keys() == {"sum", *start}


@pytest.mark.sample(1)
@jitted_or_not
@pytest.mark.parametrize(
    "around",
    [
        lambda f, x: f(f(x)),
        lambda f, x: loop(f, x, 2),
        lambda f, x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1],
        lambda f, x: f(lax.cond(x > 0, f, jnp.sin, x)),
        lambda f, x: f(lax.cond(x < 0, fresh(f), f, x)),
        lambda f, x: jax.vmap(lambda _: f(f(x)))(jnp.ones(2))[1],
    ],
    ids=["calls", "scan", "while", "cond", "both branches", "vmap"],
)
def test_an_initialiser_runs_once_and_may_use_the_programs_values(around, wrap):
    calls = []

    def constant():
        calls.append(1)
        return jax.random.normal(state.next_key())

    def f(x):
        state.variable("constant", constant)
        return x + state.variable("first", lambda x: 10 * x, x)

    run = wrap(state.pure(lambda x: around(f, x)))
    out, variables = run({}, 0, jnp.array(1.0))
    same((out, variables["first"], len(calls)), (21, 10, 1))
    same(variables["constant"], state.pure(f)({}, 0, 1.0)[1]["constant"])
    same(run(variables, 1, jnp.array(2.0)), (22, variables))
    assert len(calls) == 2


@jitted_or_not
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
def test_an_initialiser_with_arguments_is_traced_once(inner, wrap):
    calls = []
    get = lambda x: state.variable("w", lambda x: calls.append(1) or x, x)  # noqa: E731
    same(wrap(state.pure(inner(lambda x: get(x) + get(2 * x))))({}, None, 1.0), (2, {"w": 1}))
    assert len(calls) == 1


@pytest.mark.sample(1)
@jitted_or_not
def test_a_variable_in_code_that_never_runs(wrap):
    def f(x):
        return weight(x) + state.variable("from_x", lambda: x)

    _, variables = wrap(state.pure(lambda x: lax.cond(x > 0, jnp.sin, f, x)))({}, None, 1.0)
    same(variables, {"w": 3, "from_x": np.nan} if wrap is jax.jit else {"w": 3})
    later = lambda x: f(lax.cond(x > 0, jnp.negative, fresh(f), x))  # noqa: E731
    same(wrap(state.pure(later))({}, None, 1.0), (-4, {"w": 3, "from_x": -1}))


@pytest.mark.sample(2)
@jitted_or_not
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint])
def test_scopes(inner, wrap):
    shared = jh.nest(add, scope="top", absolute=True)
    layer = inner(lambda x: shared(add(x)) + 1)

    def f(x):
        block = lambda x: jh.nest(layer, scope="b")(jh.nest(layer, scope="a")(x))  # noqa: E731
        x = loop(jh.nest(block, scope="outer"), x, 2)
        state.update({"top/sum": state.variables("top")["top/sum"] + 100})
        return x, state.variables(["outer/*/sum"])

    run = wrap(state.pure(f))
    (_, listed), variables = run({}, None, 1.0)
    same(variables, {"outer/a/sum": 4, "outer/b/sum": 6, "top/sum": 110})
    same(listed, {"outer/a/sum": 4, "outer/b/sum": 6})
    same(run(variables, None, 1.0)[1], {"outer/a/sum": 8, "outer/b/sum": 12, "top/sum": 220})


def test_listing_inside_a_loop_sees_what_cached_traces_make():
    layer = jax.jit(add)

    def f(x):
        def step(x, _):
            x = jh.nest(layer, scope="b")(jh.nest(layer, scope="a")(layer(x)))
            return x, state.variables()

        return lax.scan(step, x, length=2)[1]

    for _ in range(2):
        same(state.pure(f)({}, None, 1.0)[0], {path: [1, 2] for path in ("sum", "a/sum", "b/sum")})


def test_a_warm_jit_follows_the_variables_that_it_is_given():
    f = state.pure(jax.jit(lambda: (state.variable("w", lambda: 1), len(state.variables()))))
    assert f({}, None)[0] == (1, 1)
    same(f({"w": np.ones(2, jnp.bfloat16), "v": 0}, None)[0], ([1, 1], 2))
    assert f({"w": 5}, None)[0] == (5, 1)
    assert f({}, None)[0] == (1, 1)


def test_a_trace_that_no_longer_fits_is_refused():
    layer = jax.jit(weight)
    f = state.pure(lambda x: jh.nest(layer, scope="b")(jh.nest(layer, scope="a")(x)))
    for variables in ({"a/w": 1.0}, {"a/w": 1.0, "b/w": np.ones(2)}):
        with refused("'b/w'", "traced earlier", "a function of its own"):
            f(variables, None, jnp.ones(()))
    count = jax.jit(lambda: len(state.variables()))
    with refused("would have to see 'w'"):
        state.pure(lambda: (count(), weight(1.0), count()))({}, None)


def test_repeated_calls_do_not_compile_again():
    step = jax.jit(lambda x: loop(add, x, 2) * jax.random.normal(state.next_key()))
    f = state.pure(lambda x: jh.nest(step, scope="s")(weight(x)))
    variables = f(f({}, 0, 1.0)[1], 0, 1.0)[1]
    with compilations() as events:
        f(variables, 1, 2.0)
    assert not events


def test_pytrees_python_numbers_and_assigning_a_new_name():
    def f():
        value = state.variable("opt", lambda: {"count": 0, "m": (np.ones(2, jnp.bfloat16), None)})
        state.assign("opt", {"count": value["count"] + 1, "m": (value["m"][0] * 2, None)})
        state.assign("half", 0.5)
        state.assign("half", 1)
        state.assign("key", jax.random.key(1))
        return state.variable("half", lambda: 9.0)

    given = {"half": jnp.bfloat16(0)}
    out, variables = state.pure(f)(given, None)
    assert (out.dtype, out, given) == (jnp.bfloat16, 1, {"half": 0})
    same(variables["opt"], {"count": 1, "m": ([2, 2], None)})
    assert variables["key"] == jax.random.key(1)


def test_pure_is_an_ordinary_function():
    f = state.pure(lambda x, *, n: loop(lambda x: add(weight(x)), x, n))
    variables = {"w": jnp.array([2.0, 3.0]), "sum": jnp.zeros(2)}
    same(
        jax.vmap(lambda v: f(v, None, 1.0, n=2))(variables), ([4, 9], {"w": [2, 3], "sum": [6, 12]})
    )
    same(jax.grad(lambda w: f({"w": w}, None, 1.0, n=2)[1]["sum"])(2.0), 5)
    with jax.checking_leaks():
        same(jax.jit(f, static_argnames="n")({}, 0, 1.0, n=1), (3, {"w": 3, "sum": 3}))
    nested = state.pure(jh.nest(lambda x: (add(x), f({}, None, x, n=1)[1]), scope="s"))
    same(nested({}, None, 1.0), ((1, {"w": 3, "sum": 3}), {"s/sum": 1}))


def test_an_inner_gradient_goes_through_an_assignment():
    def f(x):
        state.assign("x", x)
        return x * state.variable("x", lambda: 0.0)

    same(state.pure(jax.grad(f))({}, None, 3.0), (6, {"x": 3}))


def test_a_backward_rule_may_assign():
    spy = jax.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x, None), lambda _, ct: (add(ct),))
    f = jax.jit(jax.grad(lambda x: loop(lambda x: 2 * spy(x), x, 3)))
    same(state.pure(f)({}, None, 1.0), (8, {"sum": 14}))


@pytest.mark.sample(1)
@jitted_or_not
def test_value_and_grad(wrap):
    def loss(x):
        def step(h):
            state.assign("w", state.variable("w", lambda: 3.0) + h)
            return weight(h) * state.variable("from_x", lambda: x)

        state.variable("steps", lambda: 0)
        return add(loop(jax.checkpoint(step), x, 2)), "text"

    def by_hand(w, c, x=0.5):
        h = x * (w + x) * c
        return h * (w + x + h) * c, w + x + h

    def f(x):
        run = jh.nest(
            state.value_and_grad(loss, ["m/w", "*/from_x", "unused"], has_aux=True), scope="m"
        )
        (value, text), grads = run(x)
        assert text == "text"
        return value, grads

    for start, point in [({}, (3.0, 0.5)), ({"m/w": 1.0, "m/from_x": 2.0}, (1.0, 2.0))]:
        (value, w), (dw, dc) = jax.value_and_grad(by_hand, (0, 1), has_aux=True)(*point)
        got = wrap(state.pure(f))({**start, "unused": np.ones(2)}, None, jnp.array(0.5))
        same(got[0], (value, {"m/w": dw, "m/from_x": dc, "unused": [0, 0]}))
        same(
            got[1], {"m/w": w, "m/from_x": point[1], "m/steps": 0, "m/sum": value, "unused": [1, 1]}
        )


@jitted_or_not
def test_training_in_a_scan_from_no_variables(wrap):
    def step(_, x):
        loss, grads = state.value_and_grad(lambda: (weight(x) - 1) ** 2, "**")()
        state.update(jax.tree.map(lambda w, g: w - 0.25 * g, state.variables(), grads))
        return None, loss

    f = wrap(state.pure(lambda xs: lax.scan(step, None, xs)[1]))
    same(f({}, None, jnp.ones(3)), ([4, 1, 0.25], {"w": 1.25}))


def test_gradients_of_gradients_integers_and_lanes():
    def cube(x):
        state.variable("n", lambda: 1)
        return weight(x) ** 3

    first = lambda x: state.value_and_grad(cube, "**")(x)[1]  # noqa: E731
    assert state.pure(first)({}, None, 1.0)[0]["n"].dtype == jax.dtypes.float0
    second = state.value_and_grad(lambda x: first(x)["w"], "w")
    same(state.pure(second)({}, None, 1.0)[0], (27, {"w": 18}))
    same(
        state.pure(jax.vmap(lambda x: first(x)["w"]))({}, None, jnp.array([1.0, 2.0]))[0], [27, 216]
    )


@pytest.mark.slow
def test_weights_that_a_loop_only_reads_cost_what_they_do_by_hand():
    w, x = normal(64, 64), normal(2, 64)

    def by_hand(w, x):
        return loop(lambda h: jnp.tanh(h @ w), x, 50).sum()

    def loss(x):
        return loop(lambda h: jnp.tanh(h @ state.variable("w", jnp.eye, 64)), x, 50).sum()

    def inside(w, x):
        return state.pure(state.value_and_grad(loss, "w"))({"w": w}, None, x)[0][1]["w"]

    outside = jax.grad(lambda w, x: state.pure(loss)({"w": w}, None, x)[0])
    for f in (inside, outside):
        same(f(w / 8, x), jax.grad(by_hand)(w / 8, x), 1e-4)
        assert temporaries(f, w, x) <= 1.05 * temporaries(jax.grad(by_hand), w, x)


@pytest.mark.slow
def test_unzip_does_only_the_work_that_initial_values_need(capsys):
    def f(x):
        jax.debug.print("running")
        w = state.variable("w", lambda: jax.random.normal(state.next_key(), (2, 2)))
        mean = state.variable("mean", jnp.mean, jnp.sin(x))
        return add(append(loop(lambda h: jnp.cos(h @ w), x, 3)).sum() + mean)

    init, apply = state.unzip(f)
    variables = init(0, x=jnp.ones(2))
    assert not capsys.readouterr().out
    out, after = state.pure(f)({}, 0, jnp.ones(2))
    same(variables, {**after, "sum": 0, "mean": np.sin(1)})
    same(apply(variables, 0, jnp.ones(2)), (out, after))
    counts = operations(init, 0, jnp.ones(2))
    assert (bool(counts["sine"]), counts["cosine"], counts["dot"]) == (True, 0, 0)
    same(state.unzip(lambda x: weight(x) if x > 0 else x)[0](None, jnp.array(1.0)), {"w": 3})
    with refused("'w'", "test_state.py", "does not exist", "`create` is False"):
        apply({"mean": 0.0}, 0, jnp.ones(2))


@jitted_or_not
@pytest.mark.parametrize("scanned", [False, True])
def test_a_plant_copies_one_layer_to_another(scanned, wrap):
    def model(x):
        layer = lambda x: append(x + 1)  # noqa: E731
        return loop(layer, x, 4) if scanned else layer(layer(layer(layer(x))))

    def copy(h, step):
        kept = state.variable("kept", jnp.zeros_like, h)
        state.assign("kept", jnp.where(step == 0, h, kept))
        return jnp.where(step == 2, kept, h)

    f = state.pure(jh.harvest(jh.nest(model, scope="m")))
    got = wrap(lambda x: f({}, None, {"m/h": jh.indexed(copy)}, x))(jnp.array(0.0))
    same(got, ((2, {"m": {"h": [1, 2, 1, 2]}}), {"m/kept": 1}))


@jitted_or_not
def test_a_harvest_around_pure(wrap):
    f = jh.harvest(state.pure(lambda x: loop(lambda x: add(append(x + 1)), x, 3)))
    got = wrap(f)({"h": jh.at[1].set(10.0)}, {}, None, 0.0)
    same(got, ((11, {"sum": 22}), {"h": [1, 10, 11]}))


def on_devices(f, kind=AxisType.Auto, check_vma=True):
    mesh = jax.make_mesh((4,), ("d",), (kind,))
    mapped = jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=check_vma)
    return lambda x: mapped(jax.device_put(x, jax.NamedSharding(mesh, P("d"))))


MAPS = {
    "vmap": lambda f: jax.vmap(f, axis_name="d"),
    "pmap": lambda f: jax.pmap(f, "d"),
    "auto": lambda f: on_devices(lambda x: f(x[0])[None]),
    "explicit": lambda f: on_devices(lambda x: f(x[0])[None], AxisType.Explicit),
    "unchecked": lambda f: on_devices(lambda x: f(x[0])[None], check_vma=False),
}


@pytest.mark.sample(2)
@jitted_or_not
@pytest.mark.parametrize("kind", MAPS)
def test_lanes_share_a_variable(kind, wrap):
    def f(x):
        x = loop(lambda x: x + add(lax.pmean(x, "d")), x, 2)
        return lax.cond(x > 6, weight, jnp.negative, x)

    got = wrap(state.pure(MAPS[kind](f)))({}, None, jnp.arange(4.0))
    same(got, ([-4.5, -5.5, 19.5, 22.5], {"sum": 4.5, "w": 3}))


@pytest.mark.sample(5)
@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize(
    "f",
    [
        add,
        lambda x: loop(lambda y: add(y) + x, jnp.zeros_like(x), 2),
        lambda x: lax.cond(x > 1, lambda: add(1.0), lambda: 1.0) + x,
        lambda x: count_to(x, lambda i: i + 0 * add(1.0)),
        lambda x: x + add(jax.random.normal(state.next_key())),
        lambda x: x + state.variable("sum", lambda: x),
    ],
    ids=["value", "second step", "cond", "while", "noise", "initial"],
)
def test_a_variable_cannot_vary(f, kind):
    with refused("'sum'", "varies over"):
        state.pure(MAPS[kind](f))({}, 0, jnp.arange(4.0))


@jitted_or_not
def test_a_sharded_variable_keeps_its_sharding(wrap):
    def f(x):
        for_each = lambda x: state.assign("w", state.variable("w", jnp.zeros_like, x) + x) or x  # noqa: E731
        return loop(for_each, x, 2)

    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        x = jax.device_put(jnp.arange(4.0), P("d"))
        for start in ({}, {"w": 0 * x}):
            _, variables = wrap(state.pure(f))(start, None, x)
            same(variables, {"w": [0, 2, 4, 6]})
            assert variables["w"].sharding.spec == P("d")


@pytest.mark.sample(2)
@jitted_or_not
@pytest.mark.parametrize("kind", MAPS)
def test_zeros_like_a_value_that_varies(kind, wrap):
    f = MAPS[kind](lambda x: x + state.variable("m", jnp.ones_like, x))
    same(wrap(state.pure(f))({}, None, jnp.arange(4.0)), ([1, 2, 3, 4], {"m": 1}))


@jitted_or_not
def test_the_branch_that_runs_gives_the_initial_value(wrap):
    def f(pred, x):
        layer = lambda h: state.variable("m", lambda: h)  # noqa: E731
        return lax.cond(pred, lambda: layer(x), lambda: layer(10 * x))

    for pred, want in [(True, 3), (False, 30)]:
        same(wrap(state.pure(f))({}, None, jnp.array(pred), jnp.array(3.0)), (want, {"m": want}))
    loaded = jnp.array(5.0)
    never = lambda: loop(lambda x: x * state.variable("w", lambda: loaded), 1.0, 0)  # noqa: E731
    same(wrap(state.pure(never))({}, None)[1], {"w": 5})


def test_listing_before_a_variable_is_made():
    def loss():
        return sum(jnp.square(w) for w in state.variables().values()) + weight(1.0)

    twice = lambda: tuple(state.value_and_grad(loss, "w")()[1]["w"] for _ in range(2))  # noqa: E731
    same(state.pure(twice)({}, None)[0], (1, 7))
    with refused("in a loop that makes 'w' after it"):
        state.pure(lambda: loop(lambda _: loss(), 0.0, 2))({}, None)


def test_the_gradient_of_a_variable_that_a_plant_reads():
    plants, f = {"h": weight}, lambda: append(4.0) * weight(1.0)
    inside = state.value_and_grad(lambda: jh.plant(f)(plants), "w")
    same(state.pure(inside)({}, None)[0], (36, {"w": 24}))
    with refused("'w'", "read by a plant", "inside `value_and_grad`"):
        state.pure(jh.plant(state.value_and_grad(f, "w")))({}, None, plants)


@pytest.mark.parametrize(("dtype", "number"), [("int8", 300), ("uint8", -1), ("float16", 1e6)])
def test_a_python_number_that_does_not_fit(dtype, number):
    with refused("'a'", f"holds {dtype}", "overflows"):
        state.pure(lambda: state.assign("a", number))({"a": np.zeros((), dtype)}, None)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "change", [add, lambda x: x + jax.random.normal(state.next_key())], ids=["assign", "draw"]
)
def test_inverses_and_sweeps_may_only_read(change):
    def swept(f):
        return jh.sweep(lambda x: f(jh.sow(x, "h").sum()), "h", axes=0)

    same(state.pure(jh.inverse(lambda x: loop(weight, x, 2)))({}, 0, 18.0), (2, {"w": 3}))
    same(state.pure(swept(weight))({}, 0, jnp.arange(2.0)), ([3, 0], {"w": 3}))
    for f in (change, lambda x: loop(change, x, 2)):
        for inverted in (jh.inverse(f), jh.call_and_ldj(f)):
            with refused("changes its state", "test_state.py"):
                state.pure(inverted)({}, 0, 1.0)
        with refused("test_state.py", "`state.pure` inside the metric"):
            state.pure(swept(f))({}, 0, jnp.ones(2))


def test_threads_share_nothing():
    barrier = threading.Barrier(4)

    def f(x):
        add(x)
        barrier.wait(60)
        with concurrent.futures.ThreadPoolExecutor(1) as pool, refused("outside `state.pure`"):
            pool.submit(add, x).result()
        return loop(add, x, 2)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: state.pure(f)({}, None, x)[1]["sum"], [1.0, 2.0, 3.0, 4.0])
    assert list(results) == [3, 6, 9, 12]


@pytest.mark.parametrize(
    "call",
    [
        lambda: add(1.0),
        lambda: state.assign("w", 1),
        state.variables,
        lambda: state.update({}),
        state.next_key,
        state.value_and_grad(lambda: 1.0, "**"),
    ],
)
def test_a_call_outside_pure(call):
    warm = jax.jit(call)
    state.pure(warm)({"w": 0}, 0)
    with refused("test_state.py", "outside `state.pure`"):
        warm()


@jitted_or_not
@pytest.mark.parametrize(
    ("value", "gets"),
    [
        (np.ones(2, np.int32), "int32[2]"),
        (0.5, "float32[]"),
        (np.int8(1), "int8[]"),
        ([1], "[int32[]]"),
    ],
)
def test_a_variable_keeps_its_type(value, gets, wrap):
    with refused("'n'", "test_state.py", "holds int32[]", f"gets {gets}"):
        state.pure(wrap(lambda: state.assign("n", value)))({"n": 0}, None)


def test_other_refusals():
    def run(f, variables=None, **options):
        return state.pure(f, **options)(variables or {}, None, 1.0)

    same(run(weight, modify=False), (3, {"w": 3}))
    looped = lambda x: loop(add, x, 2)  # noqa: E731
    for f in (looped, state.value_and_grad(looped, "**")):
        with refused("'sum'", "test_state.py", "`modify=False`"):
            run(f, {"sum": 0.0}, modify=False)
    with refused("'sum'", "does not exist", "closest are 'sun'"):
        run(looped, {"sun": 0.0}, create=False)
    with refused("matches no variable", "closest paths are 'w'"):
        run(state.value_and_grad(weight, ["w", "v"]))
    with refused("integers that int32 cannot"):
        run(add, {"n": 2**40})
    with refused("'m/w'", "`variables` is flat"):
        run(jh.nest(weight, scope="m"), {"m": {"w": 1.0}})
    with refused("one real float"):
        run(state.value_and_grad(lambda x: (x, x), "**"))
    with refused("`init` must be a function", "`lambda: value`"):
        run(lambda x: state.variable("w", x))
    with refused("pytree of arrays", "'text'"):
        run(lambda x: state.assign("w", "text"))
    with refused("first two positional"):
        state.pure(add)({}, x=1.0)
    with refused("must be the variables"):
        state.pure(add)(0, {}, 1.0)
    with refused("'sum'", "custom derivative", "pass its result as an argument"):
        jax.grad(lambda x: state.pure(custom(add))({}, None, x)[0])(1.0)
    with refused("'sum'", "run a second time"):
        run(
            lambda x: jax.linearize(
                lambda x: lax.while_loop(lambda x: x < 3, lambda x: 2 * add(x), x), x
            )[1](x)
        )
    with refused("outside `state.pure`", "`jh.plant`"):
        jh.plant(state.pure(append))({"h": add}, {}, None, 1.0)
    same(run(add), (1, {"sum": 1}))


def test_a_while_loop_reads_a_variable_in_a_differentiated_checkpoint():
    def layer(x, assigns):
        def step(carry):
            scale = state.variable("scale", lambda: 3.0)
            if assigns:
                state.assign("scale", scale + 1)
            return carry[0] + 1, carry[1] * scale

        return lax.while_loop(lambda carry: carry[0] < 2, step, (0, x))[1]

    def f(x, assigns):
        y, slope = jax.linearize(jax.checkpoint(lambda x: layer(x, assigns)), x)
        return y, slope(1.0)

    same(state.pure(f)({}, None, 2.0, False), ((18, 9), {"scale": 3}))
    with refused("'scale'", "run a second time"):
        state.pure(f)({}, None, 2.0, True)
