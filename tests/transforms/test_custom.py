import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, eager, jitted_or_not, loop, refused, same
from jax import lax

import jaxharvest as jh


def with_jvp(body):
    f = jax.custom_jvp(body)
    f.defjvp(lambda xs, dots: (f(*xs), 7 * dots[0]))
    return f


def with_vjp(body, **options):
    f = jax.custom_vjp(body)
    f.defvjp(lambda x: (f(x), None), lambda _, g: (7 * g,), **options)
    return f


custom = pytest.mark.parametrize("custom", [with_jvp, with_vjp])
inside = pytest.mark.parametrize("inner", [eager, jax.jit])


def cube(x):
    return clobber(x**3) + 1


@pytest.mark.sample(1)
@custom
@inside
@jitted_or_not
def test_the_result_keeps_the_rule_and_reaps_differentiate_through_the_body(wrap, inner, custom):
    run = jh.call_and_reap(inner(custom(cube)))
    same(wrap(run)(2.0), (9, {"h": 8}))
    same(wrap(jax.grad(lambda x: run(x)[0]))(2.0), 7)
    same(wrap(jax.grad(lambda x: run(x)[0] + run(x)[1]["h"]))(2.0), 19)
    same(wrap(jax.grad(jax.grad(lambda x: run(x)[1]["h"])))(2.0), 12)
    same(wrap(jax.grad(lambda xs: jax.vmap(run)(xs)[0].sum()))(jnp.ones(2)), [7, 7])
    batched = jh.call_and_reap(jax.vmap(inner(custom(cube))))
    same(
        wrap(jax.grad(lambda xs: sum(map(jnp.sum, jax.tree.leaves(batched(xs))))))(jnp.ones(2)),
        [10, 10],
    )
    assert not jax.make_jaxpr(jax.grad(lambda x: run(x)[0]))(2.0).effects


@pytest.mark.sample(1)
@custom
@inside
def test_plants_work_inside_until_they_are_differentiated_from_outside(inner, custom):
    f = inner(custom(cube))
    same(jax.jit(jh.plant(f))({"h": 5.0}, 2.0), 6)
    same(jh.plant(jax.value_and_grad(f))({"h": 5.0}, 2.0), (6, 7))
    with refused("Site 'h' (sown at ", "custom derivative", "differentiate inside the harvest"):
        jax.grad(lambda x: jh.plant(f)({"h": 5.0}, x))(2.0)
    with refused("Site 'h'", "custom derivative"):
        jh.reap_grads(f)(2.0)


def by_callback(x):
    return clobber(jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct((), np.float32), x))


def by_while(x):
    return lax.while_loop(lambda h: h > 1, lambda h: clobber(h / 2), x)


@pytest.mark.sample(3)
@custom
@pytest.mark.parametrize("body", [by_callback, by_while, lambda x: clobber(jnp.sqrt(x - 4))])
@jitted_or_not
def test_a_body_without_a_derivative_does_no_harm_while_its_reaps_are_only_read(wrap, body, custom):
    f = jh.call_and_reap(lambda x: loop(custom(body), x, 1))
    same(wrap(jax.grad(f, has_aux=True))(4.0), (7, {"h": body(4.0)}))


def test_the_derivative_of_a_reap_that_has_none_is_refused():
    with refused("through that function's body", "JAX said"):
        jax.grad(lambda x: jh.reap(with_jvp(by_callback))(x)["h"])(4.0)


@custom
def test_a_function_that_needs_concrete_values_works_as_it_does_in_jax(custom):
    def branching(x):
        return x if x > 0 else -x

    def f(x):
        return clobber(custom(branching)(x))

    same(jax.grad(lambda x: jh.reap(f)(x)["h"])(-2.0), 7)
    same(jh.reap(custom(lambda x: clobber(branching(x))))(-2.0), {"h": 2})
    with refused("'h'", "needs concrete values"):
        jax.grad(lambda x: jh.reap(custom(lambda x: clobber(branching(x))))(x)["h"])(-2.0)


@custom
def test_a_print_in_the_body_runs_once(custom):
    calls = []

    def body(x):
        jax.debug.callback(calls.append, x)
        return cube(x)

    jax.grad(jh.call_and_reap(custom(body)), has_aux=True)(2.0)
    jax.effects_barrier()
    assert len(calls) == 1


def test_a_body_that_writes_to_a_ref_is_not_run_twice():
    counter = jax.new_ref(0)

    def body(x):
        counter[...] += 1
        return cube(x)

    f = jh.call_and_reap(with_vjp(body))
    jax.jit(f)(2.0)
    with refused("'h'", "has to run twice", "WriteEffect"):
        jax.grad(f, has_aux=True)(2.0)
    assert counter[...] == 1


def in_rules():
    """Functions with a sow in each part, constants too. Fresh, since JAX memoises the rules."""

    @jax.custom_jvp
    def f(x):
        return append(x, "function")

    @f.defjvp
    def _(xs, dots):
        return xs[0], append(jnp.float32(2), "jvp") * dots[0]

    @jax.custom_vjp
    def g(x):
        return x

    g.defvjp(lambda x: (x, append(jnp.float32(3), "fwd")), lambda r, ct: (append(r * ct, "bwd"),))
    return jax.jit(lambda x: loop(lambda x: g(f(x)), x, 2))


@pytest.mark.sample(2)
@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_sows_in_rules_work_whichever_order_the_calls_come_in(order):
    f = in_rules()
    checks = [
        lambda: same(jax.grad(f)(1.0), 36),
        lambda: same(jh.reap(f)(1.0), {"function": [1, 1]}),
        lambda: same(
            jax.grad(jax.jit(jh.call_and_reap(f)), has_aux=True)(1.0), (36, {"function": [1, 1]})
        ),
        lambda: same(jh.reap(jax.grad(f))(1.0), {"jvp": [2, 2], "fwd": [3, 3], "bwd": [18, 3]}),
    ]
    for i in order:
        checks[i]()


@pytest.mark.slow
def test_sows_in_rules_are_planted_nested_and_batched():
    same(jh.plant(jax.grad(in_rules()))({"jvp": jh.at[0].set(1.0), "fwd": 5.0}, 1.0), 50)
    want = {"jvp": [2, 2], "fwd": [3, 3], "bwd": [18, 3]}
    same(jh.reap(jax.grad(jh.nest(in_rules(), scope="s")))(1.0), {"s": want})

    def loss(xs):
        return jax.vmap(lambda x: lax.cond(x > 0, in_rules(), jnp.sin, x))(xs).sum()

    reaps = jh.reap(jax.grad(loss), capacity=2)(jnp.array([-1.0, 1.0]))
    same({name: b.values for name, b in reaps.items()}, {k: [[0, 0], v] for k, v in want.items()})


def test_a_sown_tangent_exists_only_in_forward_mode():
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, dots: (xs[0], 2 * jh.sow(dots[0], "tangent")))
    same(jh.reap(lambda x: jax.jvp(f, (x,), (3.0,)))(1.0), {"tangent": 3})
    same(jh.call_and_reap(jax.grad(f), missing="ignore")(1.0), (2, {}))
    with refused("'tangent'", "as a tangent in reverse mode"):
        jh.plant(jax.grad(f))({"tangent": 0.0}, 1.0)


@pytest.mark.slow
@inside
def test_the_options_of_custom_functions(inner):
    f = jax.custom_vjp(lambda power, x, n: clobber(x**power) * n, nondiff_argnums=(0,))
    f.defvjp(
        lambda p, x, n: (f(p, x.value, n.value), None),
        lambda p, _, g: (p * g, None),
        symbolic_zeros=True,
    )
    same(jax.grad(jh.call_and_reap(inner(lambda x: f(3, x, 2))), has_aux=True)(2.0), (3, {"h": 8}))
    optimised = jax.checkpoint(inner(with_vjp(cube, optimize_remat=True)))
    same(jh.call_and_reap(jax.grad(optimised))(2.0), (7, {"h": 8}))


@custom
def test_a_custom_function_may_close_over_values_of_an_outer_jit(custom):
    def run(x, gain):
        return jax.grad(jh.call_and_reap(custom(lambda x: clobber(gain * x))), has_aux=True)(x)

    same(jax.jit(run)(2.0, 5.0), (7, {"h": 10}))
    same(jax.vmap(run, (None, 0))(2.0, jnp.array([5.0])), ([7], {"h": [10]}))
