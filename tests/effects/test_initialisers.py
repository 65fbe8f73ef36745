"""A variable's first value is that of the first call that the program reaches, as in Python."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import count_to, jitted_or_not, loop, refused, same
from jax import lax
from jax.experimental import checkify

from jaxharvest import _jax, state

YES, NO = np.True_, np.False_


def get(value):
    return state.variable("v", lambda: value)


def maybe(pred, f):
    lax.cond(pred, lambda: [f()][:0], list)


NEVER = {
    "cond": lambda p, x: maybe(p, lambda: get(2 * x)),
    "while": lambda p, x: count_to(p.astype(int), lambda i: i + 0 * get(2 * x).astype(int)),
    "assign": lambda p, x: maybe(p, lambda: state.assign("v", 2 * x)),
    "two constants": lambda p, x: (maybe(p, lambda: get(6.0)), maybe(p, lambda: get(1.0))),
    "gradient": lambda p, x: state.value_and_grad(
        lambda: maybe(p, lambda: state.assign("v", 2 * x)) or x, "**"
    )(),
}


@pytest.mark.sample(3)
@jitted_or_not
@pytest.mark.parametrize("kind", NEVER)
def test_a_variable_that_is_never_made_has_no_value(kind, wrap):
    run = wrap(state.pure(lambda p, x: (jax.jit(NEVER[kind])(p, x), state.variables())[1]))
    nothing = {"v": np.nan} if wrap is jax.jit else {}
    same(run({}, None, NO, 3.0), (nothing, nothing))
    same(run({}, None, YES, 3.0), ({"v": 6}, {"v": 6}))
    same(run({"v": 1.0}, None, NO, 3.0), ({"v": 1}, {"v": 1}))


FROM_DATA = {
    "argument": lambda p, x: maybe(p, lambda: state.variable("v", lambda a: a.mean(), x)),
    "closure": lambda p, x: maybe(p, lambda: state.variable("v", lambda: jnp.mean(x))),
    "computed": lambda p, x: maybe(p, functools.partial(get, jnp.mean(x))),
}


@pytest.mark.parametrize("array", [jnp.array, np.float32])
@pytest.mark.parametrize("kind", FROM_DATA)
def test_a_skipped_initialiser_does_not_take_its_batch(kind, array):
    run, x = state.pure(FROM_DATA[kind]), array([1.0, 3.0])
    assert run({}, None, NO, x)[1] == {}
    same(run({}, None, YES, 10 * x)[1], {"v": 20})


def test_a_constant_array_is_no_data():
    table = jnp.arange(2.0)
    f = lambda p: maybe(p, lambda: get(table))  # noqa: E731
    same(state.unzip(f)[0](None, NO), {"v": table})
    for run in (state.pure(f), jax.jit(state.pure(f))):
        same(run({}, None, NO)[1], {"v": table})
    same(state.pure(lambda: maybe(NO, lambda: get(np.arange(2.0))))({}, None)[1], {"v": table})
    same(state.unzip(FROM_DATA["argument"])[0](None, NO, table), {"v": np.nan})


def test_checkify_says_why_and_integers_raise():
    run = jax.jit(state.pure(NEVER["cond"]))
    error, _ = checkify.checkify(run)({}, None, NO, 3.0)
    assert all(text in error.get() for text in ("'v'", "test_initialisers.py", "did not run"))
    same(run({}, None, YES, 3)[1], {"v": 6})
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"'v' .* has no value"):
        jax.block_until_ready((run({}, None, NO, 3), jax.effects_barrier()))
    _jax.forget_failed_effects()
    same(
        jax.vmap(run, (None, None, 0, None))({}, None, np.array([YES, NO]), 3.0)[1],
        {"v": [6, np.nan]},
    )


@pytest.mark.parametrize("kind", ["cond", "assign"])
def test_a_variable_that_was_never_made_has_no_gradient(kind):
    slope = jax.jit(jax.grad(lambda x, p: state.pure(NEVER[kind])({}, None, p, x)[1]["v"]))
    same((slope(3.0, YES), slope(3.0, NO)), (2, np.nan))


def test_a_variable_that_is_always_made_needs_no_check():
    def f(p, n):
        n = loop(lambda n: n + get(n), n, 2)
        lax.cond(p, lambda: state.assign("w", n), lambda: state.assign("w", -n))
        lax.cond(p, lambda: state.variable("u", lambda: 1), lambda: state.variable("u", lambda: 2))

    exported = jax.export.export(jax.jit(state.pure(f)))({}, None, YES, 1)
    same(exported.call({}, None, NO, 1)[1], {"v": 1, "w": -3, "u": 2})


FIRSTS = {
    "constant": lambda x, n: get(n),
    "argument": lambda x, n: state.variable("v", jnp.full, (), n),
    "traced": lambda x, n: get(x * n),
    "assigned": lambda x, n: state.assign("v", n),
}


@pytest.mark.sample(3)
@jitted_or_not
@pytest.mark.parametrize(("a", "b"), list(itertools.product(FIRSTS, repeat=2))[::3])
def test_of_two_initialisers_the_first_that_is_reached(a, b, wrap):
    def branches(p, x):
        lax.cond(p, lambda: [FIRSTS[a](x, 2.0)][:0], lambda: [FIRSTS[b](x, 3.0)][:0])
        return get(9.0)

    def in_turn(p, x):
        maybe(p, lambda: FIRSTS[a](x, 2.0))
        return jax.jit(lambda x: get(3.0 * x if b == "traced" else 3.0))(x)

    for f in (branches, in_turn):
        run = wrap(state.pure(f))
        for pred, want in [(YES, 2), (NO, 3)]:
            same(run({}, None, pred, jnp.ones(())), (want, {"v": want}))


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1], [1, 2, 0]])
def test_branches_in_a_loop_and_unzip(order):
    def step(_, i):
        value = lax.switch(i, [lambda: get(10.0), lambda: get(20.0), lambda: get(30.0)])
        state.assign("v", value + 1)
        return None, value

    f, first = lambda: lax.scan(step, None, jnp.array(order))[1], 10 * order[0] + 10
    same(state.pure(f)({}, None), ([first, first + 1, first + 2], {"v": first + 3}))
    same(state.unzip(f)[0](None), {"v": first})


@pytest.mark.slow
@pytest.mark.sample(1)
@jitted_or_not
def test_random_initialisers_and_their_gradient(wrap):
    def noise(gain):
        return state.variable("v", lambda: gain * jax.random.normal(state.next_key()))

    def loss(p):
        return lax.cond(p, lambda: noise(1), lambda: noise(2)) ** 2

    unit = state.pure(noise)({}, 0, 1)[0]
    run = wrap(state.pure(state.value_and_grad(loss, "v")))
    for pred, v in [(YES, unit), (NO, 2 * unit)]:
        same(run({}, 0, pred), ((v**2, {"v": 2 * v}), {"v": v}))


@pytest.mark.sample(1)
@pytest.mark.parametrize("mapped", [jax.vmap, jax.pmap])
def test_lanes_on_two_branches(mapped):
    def run(a, b):
        def draw(gain):
            return state.variable("v", lambda: gain + 0 * jax.random.normal(state.next_key()))

        def other():
            return state.variable("v", lambda: b + 0 * jax.random.normal(state.next_key()))

        lane = lambda x: lax.cond(x > 1, lambda: draw(a), other)  # noqa: E731
        return state.pure(mapped(lane))({}, 0, jnp.arange(4))

    same(run(2.0, 2.0), ([2] * 4, {"v": 2}))
    with refused("'v'", "varies over"):
        run(2.0, 3.0)


def test_cached_traces_with_two_initialisers():
    one, two = jax.jit(lambda: get(1.0)), jax.jit(lambda: get(2.0))
    same([state.pure(f)({}, None)[0] for f in (one, two)][1], 2)
    with refused("'v'", "traced earlier"):
        state.pure(lambda p: lax.cond(p, one, two))({}, None, YES)
    same(state.pure(lambda: (one(), two()))({}, None)[0], (1, 1))


MADE_INSIDE = {
    "plainly": lambda p, a: get(a),
    "in a branch": lambda p, a: lax.cond(p, lambda: get(a), lambda: get(a + 1)),
    "in a loop": lambda p, a: loop(lambda _: get(a), a, 2),
    "over a constant": lambda p, a: lax.cond(~p, lambda: get(1.0), lambda: get(a)),
}


@pytest.mark.sample(2)
@jitted_or_not
@pytest.mark.parametrize("pattern", ["**", "w"])
@pytest.mark.parametrize("kind", MADE_INSIDE)
def test_an_outer_derivative_goes_through_an_initialiser_in_a_gradient(kind, pattern, wrap):
    def loss(a):
        w = state.variable("w", lambda: 1.0)
        return w * MADE_INSIDE[kind](jnp.array(True), a * w) ** 3

    def f(a):
        (value, grads), variables = state.pure(state.value_and_grad(loss, pattern))({}, None, a)
        return jnp.stack([value, grads["w"], grads.get("v", 3 * a**2), variables["v"]])

    same(wrap(f)(2.0), [8, 8, 12, 2])  # To `value_and_grad`, `v` does not depend on `w`.
    for derivative in (jax.jacfwd, jax.jacrev):
        same(wrap(derivative(f))(2.0), [12, 12, 12, 1])


INNER = {
    "nothing": lambda f: f,
    "value_and_grad": lambda f: lambda x: state.value_and_grad(f, "w")(x)[0],
    "grad": jax.grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,))[0],
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None])[0],
}


@pytest.mark.sample(2)
@jitted_or_not
@pytest.mark.parametrize("inner", INNER)
def test_the_first_gradient_is_that_of_later_calls(inner, wrap):
    def loss(x):
        w = state.variable("w", lambda: 2.0)
        return w * get(3 * w) * x

    run = wrap(state.pure(state.value_and_grad(INNER[inner](loss), "**")))
    first, variables = run({}, None, jnp.ones(()))
    same(first, (12, {"w": 6, "v": 2}))
    same(run(variables, None, jnp.ones(()))[0], first)


@jitted_or_not
def test_a_first_step_whose_variable_is_made_on_devices(wrap):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("d",))
    scaled = jax.shard_map(
        lambda x: x * get(1.0), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d")
    )

    def step(x):
        _, grads = state.value_and_grad(lambda: scaled(x).sum(), "v")()
        state.update(jax.tree.map(jnp.subtract, state.variables(), grads))

    same(wrap(state.pure(step))({}, None, jnp.array([1.0, 2.0]))[1], {"v": -2})
