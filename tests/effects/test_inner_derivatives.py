"""A derivative inside `pure` goes through variables, as it does when they are passed by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import eager, jitted_or_not, loop, refused, same
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxharvest as jh
from jaxharvest import state


def put(x):
    state.assign("v", x)


def get():
    return state.variable("v", lambda: 1.0)


def on_devices(f):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=P("d"))


def in_a_tree(x):
    state.assign("tree", {"n": 1, "x": x**2})
    return state.variables()["tree"]["x"]


def inner_update(x):
    put(x)
    grads = state.value_and_grad(lambda: get() ** 3, "v")()[1]
    state.update({"v": get() - grads["v"]})
    return get()


# Each with the same function, written without state.
PROGRAMS = {
    "plain": (lambda x: put(x**2) or get(), jnp.square),
    "set in jit": (lambda x: jax.jit(put)(x**2) or get(), jnp.square),
    "read in jit": (lambda x: put(x**2) or jax.jit(get)(), jnp.square),
    "remat": (
        lambda x: jax.checkpoint(lambda x: put(x**2) or jnp.sin(get()))(x),
        lambda x: jnp.sin(x**2),
    ),
    "scan": (lambda x: (loop(lambda _: put(get() * x), None, 3), get())[1], lambda x: x**3),
    "taken": (lambda x: lax.cond(x > 0, put, lambda _: None, x**2) or get() * x, lambda x: x**3),
    "untaken": (lambda x: lax.cond(x < 0, put, lambda _: None, x**2) or get() * x, lambda x: x),
    "overwritten": (lambda x: put(x) or put(2.0) or get() * x, lambda x: 2 * x),
    "stopped": (
        lambda x: put(lax.stop_gradient(x)) or get() * x,
        lambda x: lax.stop_gradient(x) * x,
    ),
    "initial value": (lambda x: state.variable("u", lambda: x**2), jnp.square),
    "pytree": (in_a_tree, jnp.square),
    "scope": (lambda x: jh.nest(put, scope="s")(x**2) or state.variables()["s/v"], jnp.square),
    "vmap": (
        lambda x: jax.vmap(lambda y: put(lax.pmean(y, "i")) or get() * y, axis_name="i")(
            x * jnp.arange(3.0)
        ).sum(),
        lambda x: 3 * x**2,
    ),
    "devices": (
        lambda x: on_devices(lambda y: put(lax.psum(y[0], "d")) or get() * y)(
            x * jnp.ones(4)
        ).sum(),
        lambda x: 16 * x**2,
    ),
    "value_and_grad": (inner_update, lambda x: x - 3 * x**2),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("wrap", [jax.jit, pytest.param(eager, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_through_an_assignment_and_a_later_read(name, wrap):
    f, by_hand = PROGRAMS[name]
    run = wrap(state.pure(jax.value_and_grad(f)))
    for start in ({}, {"v": 1.0}):
        same(run(start, None, 3.0)[0], jax.value_and_grad(by_hand)(3.0), 1e-5)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "derive",
    [
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.grad(jax.grad(f)),
        lambda f: lambda x: jax.linearize(f, x)[1](x),
        lambda f: lambda x: jax.vjp(f, x)[1](x)[0],
        lambda f: jax.jit(jax.grad(f)),
        lambda f: lambda x: loop(jax.grad(lambda x: put(1.0) or f(x)), x, 2),
    ],
)
def test_each_kind_of_derivative(derive):
    f, by_hand = PROGRAMS["scan"]
    run = lambda f: state.pure(derive(f))({}, None, 2.0)[0]  # noqa: E731
    same(run(f), run(by_hand))


def test_a_while_loop_in_forward_mode():
    def f(x):
        lax.while_loop(lambda _: get() < 20, lambda _: put(get() * x), None)
        return get()

    same(state.pure(lambda x: jax.jvp(f, (x,), (1.0,)))({}, None, 3.0), ((27, 27), {"v": 27}))


def test_a_value_from_before_the_derivative_is_a_constant_only_to_it():
    f = state.pure(lambda x: put(x) or jax.grad(lambda y: put(get() * y) or get() * y)(x))
    same(f({}, None, 3.0)[0], 18)
    same(jax.grad(lambda x: f({}, None, x)[0])(3.0), 12)


@jitted_or_not
def test_a_statistic_that_is_only_kept_spoils_no_gradient(wrap):
    def f(x):
        return loop(lambda x: put(get() + jnp.sqrt(x)) or 2 * x, x, 2)

    same(wrap(state.pure(jax.grad(f)))({}, None, 0.0), (4, {"v": 1}))


@pytest.mark.slow
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_functions_with_a_custom_derivative(kind, inner):
    def custom(f):
        g = kind(f)
        if kind is jax.custom_jvp:
            g.defjvp(lambda xs, dots: (f(*xs), 5 * dots[0]))
        else:
            g.defvjp(lambda x: (f(x), None), lambda _, ct: (5 * ct,))
        return inner(g)

    def run(f):
        return state.pure(jax.grad(f))({}, None, 3.0)

    same(run(custom(lambda x: put(get() + x) or x)), (5, {"v": 4}))
    same(run(lambda x: get() * custom(lambda x: get() * x)(x)), (5, {"v": 1}))
    with refused("'v'", "is set in a function with a custom derivative", "read outside"):
        run(lambda x: custom(lambda x: put(x) or x)(x) * get())
    with refused("'v'", "test_inner_derivatives.py", "is read in a function with a custom"):
        run(lambda x: put(x) or custom(lambda x: get() * x)(x))
    sets, reads = custom(lambda x: put(x) or x), custom(lambda x: get() * x)
    both = custom(lambda x: (get() * x, put(x))[0])
    for f in (
        lambda x: reads(sets(x)),
        lambda x: both(both(x)),
        lambda x: loop(both, x, 2),
        lambda x: loop(lambda x: sets(reads(x)), x, 2),
    ):
        with refused("'v'", "is read in a function with a custom", "set in an earlier such call"):
            run(inner(f))
    same(run(inner(lambda x: sets(reads(x)))), (25, {"v": 3}))


def test_a_cached_derivative_in_two_scopes():
    step = jax.jit(jax.grad(PROGRAMS["plain"][0]))
    both = state.pure(lambda x: [jh.nest(step, scope=s)(x) for s in "ab"])
    same(tuple(both({}, None, np.float32(3))[0]), (6, 6))
