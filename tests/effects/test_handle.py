"""Handlers, against counts and values that are known by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, compilations, count_to, jitted_or_not, loop, refused, same
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

import jaxharvest as jh
from jaxharvest import state

tell_p = Primitive("tell")
tell_p.multiple_results = True
tell_p.def_abstract_eval(lambda x, *, weight: [x])


def tell(x):
    return tell_p.bind(x, weight=10)[0]


def digits(number, x, *, weight):
    """Writes each value down as one more digit, and so shows their order."""
    return [x], weight * number + x


def sines(count, x, **params):
    return lax.sin_p.bind(x, **params), count + x.size


def custom(kind, f):
    g = kind(f)
    if kind is jax.custom_jvp:
        g.defjvp(lambda xs, dots: (g(*xs), 2 * dots[0]))
    else:
        g.defvjp(lambda x: (g(x), None), lambda _, ct: (2 * ct,))
    return g


def on_devices(f, check_vma=True):
    def mapped(x):
        mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
        specs = dict(in_specs=P("d"), out_specs=P("d"))
        return jax.shard_map(f, mesh=mesh, check_vma=check_vma, **specs)(x)

    return mapped


@pytest.mark.sample(6)
@jitted_or_not
@pytest.mark.parametrize("key", [tell_p, "tell"])
@pytest.mark.parametrize(
    ("f", "number"),
    [
        (lambda x: tell(tell(x) + 1), 12),
        (lambda x: (tell(x + 2), jax.jit(tell)(x))[1], 31),
        (lambda x: loop(lambda x: tell(x) + 1, x, 3), 123),
        (lambda x: lax.scan(lambda c, y: (c, tell(y)), x, jnp.arange(3.0), reverse=True)[0], 210),
        (lambda x: lax.while_loop(lambda x: tell(x) < 3, lambda x: tell(x + 5) - 4, x), 16273),
        (lambda x: lax.switch(1, [tell, lambda x: tell(x + 1), jnp.sin], x), 2),
        (lambda x: jax.checkpoint(lambda x: loop(tell, x, 2))(x), 11),
        (lambda x: custom(jax.custom_jvp, tell)(custom(jax.custom_vjp, tell)(x) + 1), 12),
        (lambda x: jh.reap(lambda x: loop(lambda x: append(tell(x)) + 1, x, 2))(x), 12),
        (jnp.sin, 0),
    ],
)
def test_in_the_order_of_execution(f, number, key, wrap):
    _, after = wrap(jh.handle(f, {key: digits}))(0, jnp.array(1.0))
    same(after, number)


@pytest.mark.sample(1)
@jitted_or_not
@pytest.mark.parametrize(
    ("f", "count"),
    [
        (jax.vmap(lambda x: loop(jnp.sin, x, 3)), 12),
        (jax.vmap(lambda n: count_to(n, lambda i: i + 0 * jnp.sin(i))), 12),
        (
            jax.vmap(
                lambda n: lax.while_loop(lambda i: i + 0 * jnp.sin(i) < n, lambda i: i + 1, 0.0)
            ),
            16,
        ),
        (jax.vmap(lambda x: lax.cond(x > 1, jnp.sin, jnp.cos, x)), 4),
        (jax.grad(lambda x: loop(jnp.cos, x, 2).sum()), 8),
        (jax.grad(jax.checkpoint(lambda x: jnp.square(jnp.sin(x)).sum())), 8),
        (on_devices(lambda x: loop(jnp.sin, x, 3)), 3),
        (jax.pmap(jnp.sin), 1),
    ],
)
def test_it_sees_the_program_after_inner_transformations(f, count, wrap):
    x = jnp.arange(4.0)
    same(wrap(jh.handle(f, {"sin": sines}))(0, x), (f(x), count))


@jitted_or_not
def test_jaxs_own_functions_with_custom_rules(wrap):
    leaky = {lax.max_p: lambda n, x, y: (lax.max(x, 0.1 * x), n + 1)}
    same(wrap(jh.handle(jax.nn.relu, leaky))(0, jnp.array([-1.0, 1.0])), ([-0.1, 1], 1))


@jitted_or_not
def test_the_matmul_in_an_einsum(wrap):
    doubled = {"dot_general": lambda n, *xs, **kw: (2 * lax.dot_general_p.bind(*xs, **kw), n + 1)}
    f = jax.grad(lambda x: jnp.einsum("i,i", x, jnp.ones(2)))
    same(wrap(jh.handle(f, doubled))(0, jnp.ones(2)), ([2, 2], 2))


@jitted_or_not
def test_its_own_operations_go_only_to_outer_handlers(wrap):
    twice = {"sin": lambda n, x, **_: (jnp.sin(jnp.sin(x)), n + 1)}
    f = jh.handle(jh.handle(lambda x: loop(jnp.sin, x, 3), twice), {"sin": sines})
    same(wrap(f)(0, 0, 1.0), ((loop(jnp.sin, 1.0, 6), 3), 6))


@jitted_or_not
def test_a_handler_may_sow_and_use_state(wrap):
    def noisy(_, x, **params):
        state.assign("calls", state.variable("calls", lambda: 0) + 1)
        return append(x + 1), None

    f = jh.harvest(
        state.pure(jh.handle(lambda x: count_to(x, lambda i: i + 0 * jnp.sin(i)), {"sin": noisy})),
        capacity=3,
    )
    ((out, _), variables), reaps = wrap(f)({}, {}, None, None, 2.0)
    same((out, variables, reaps["h"].values), (2, {"calls": 2}, [2, 3, 0]))


def test_closures_are_never_stale_and_compile_once():
    f = jax.jit(lambda x: loop(jnp.sin, x, 2))

    def run(gain):
        return jh.handle(f, {"sin": lambda s, x, **_: (gain * x, s)})((), 1.0)[0]

    gains = [jnp.array(2.0), jnp.array(3.0)]
    assert run(gains[0]) == 4
    with compilations() as events:
        out = run(gains[1])
    assert (out, events) == (9, [])


def test_derivatives_and_maps_from_outside():
    def total(s, x, **params):
        return lax.sin_p.bind(x, **params), {"sum": s["sum"] + x**2}

    f = jh.handle(lambda x: loop(custom(jax.custom_vjp, jnp.sin), x, 1), {"sin": total})
    same(jax.grad(lambda x: f({"sum": 0}, x)[0])(3.0), 2)
    same(jax.grad(lambda x: f({"sum": 0}, x)[1]["sum"])(3.0), 6)
    same(jax.vmap(f)({"sum": np.ones(2)}, jnp.arange(2.0))[1], {"sum": [1, 2]})
    altered = jh.handle(custom(jax.custom_jvp, jnp.sin), {"sin": lambda s, x, **_: (x, s)})
    with refused("`sin`", "custom derivative", "Differentiate inside `handle`"):
        jax.grad(lambda x: altered(None, x)[0])(1.0)


@pytest.mark.parametrize("check_vma", [True, False])
def test_devices_have_one_state(check_vma):
    def run(f, join):
        handler = lambda s, x, **_: (x, s + join(x.sum()))  # noqa: E731
        return jh.handle(on_devices(f, check_vma), {"sin": handler})(0.0, jnp.arange(4.0))[1]

    same(run(jnp.sin, lambda x: lax.psum(x, "d")), 6)
    for f, join in [
        (jnp.sin, lambda x: x),
        (jnp.sin, lambda x: x + lax.psum(x, "d")),
        (lambda x: lax.cond(x[0] > 1, jnp.sin, jnp.cos, x), lambda x: 1),
    ]:
        with refused("`sin`", "a value for each device"):
            run(f, join)


def test_the_combiner_of_a_scatter_is_no_operation_of_the_program():
    f = jh.handle(
        lambda x: x.at[0].add(x[1] + 1),
        {"add": lambda n, x, y: (x + y, n + (x.dtype == "float32"))},
    )
    same(f(0, jnp.ones(2)), ([3, 1], 1))


@jitted_or_not
@pytest.mark.parametrize(
    ("handler", "phrases"),
    [
        (lambda s, x, **_: x, ["must return `(result, state)`"]),
        (lambda s, x, **_: (x[:1], s), ["returns [float32[1]]", "needs [float32[2]]"]),
        (lambda s, x, **_: (x.astype("bfloat16"), s), ["returns [bfloat16[2]]"]),
        (lambda s, x, **_: (x, x), ["gets the state int32[] but returns float32[2]"]),
        (lambda s, x, **_: (x, s + 0.5), ["gets the state int32[] but returns float32[]"]),
        (lambda s, x, **_: (x, 2**31), ["overflows its state's int32"]),
        (lambda s, x, **_: (x, "text"), ["must return arrays"]),
    ],
)
def test_a_handler_that_does_not_fit(handler, phrases, wrap):
    with refused("The handler of `sin`", *phrases):
        jh.handle(wrap(lax.sin), {"sin": handler})(np.int32(0), jnp.ones(2))


def test_other_refusals():
    for handlers, phrases in [
        ([sines], ["must be a dict"]),
        ({jnp.sin: sines}, ["keyed by primitives"]),
        ({"sine": sines}, ["No primitive is named 'sine'", "sin"]),
        ({"sin": 1}, ["must be a function"]),
        ({"sin": sines, lax.sin_p: sines}, ["two handlers"]),
        ({"shard_map": sines}, ["primitives inside it"]),
    ]:
        with refused(*phrases):
            jh.handle(jnp.sin, handlers)
    with refused("first positional argument"):
        jh.handle(jnp.sin, {})(x=1.0)
    with refused("pytree of arrays", "'text'"):
        jh.handle(jnp.sin, {})("text", 1.0)
    solve = lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: b * jnp.sin(x))  # noqa: E731
    with refused("inside `custom_linear_solve`", "a handler of its own"):
        jh.handle(solve, {"sin": sines})(0, 1.0)
    branchy = jax.vmap(lambda x: lax.cond(x > 0, lambda x: append(jnp.sin(x)), append, x))
    with refused("not been batched yet", "inside `handle`"):
        jh.reap(jh.handle(branchy, {"sin": sines}))(0, jnp.ones(2))
    same(jh.handle(jh.reap(branchy), {"sin": sines})(0, jnp.ones(2))[1], 2)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.at[0].apply(jnp.exp),
        lambda x: lax.reduce(x, 0.0, lambda a, b: jnp.log(jnp.exp(a) + jnp.exp(b)), (0,)),
    ],
)
def test_a_combiner_of_the_users_own_is_refused(f):
    with refused("`exp` is inside", "handler of its own"):
        jh.handle(f, {"exp": lambda n, x, **_: (x, n + 1)})(0, jnp.ones(2))
