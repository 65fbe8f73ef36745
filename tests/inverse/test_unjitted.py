"""Without `jit`, an inversion compiles its loops once, and never goes stale."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, compilations, same
from jax import lax

import jaxharvest as jh

X = jnp.array([0.3, -0.7, 1.1])


def layers(x, w):
    return lax.scan(lambda x, w: (append(jax.nn.softplus(x) * w), None), x, w)[0]


def searched(x, w):
    def newton(y):
        return lax.while_loop(
            lambda state: state[0] < 20,
            lambda state: (state[0] + 1, (2 * state[1] ** 3 + y) / (3 * state[1] ** 2 + w)),
            (0, y),
        )[1]

    f = jh.custom_inverse(lambda x: x**3 + w * x)
    f.def_inverse_unary(newton)
    return f(x)


LOOPS = {
    "scan": (layers, ()),
    "cond": (lambda x, w: lax.cond(w[0] > 0, jnp.exp, jnp.sinh, x * w), ()),
    "custom": (searched, ()),
    "spline": (lambda x, w: jnp.interp(x, 3.0 * jnp.arange(-1, 2), jnp.cumsum(w)), ()),
    "monotone": (lambda x, w: x + w * jnp.tanh(x), "monotone"),
    "contraction": (lambda x, w: x + jnp.tanh(x[::-1] * w + x.sum()) / 9, "contractive"),
}


def weights(i):
    return jnp.full(3, 1 + i / 8)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", LOOPS)
def test_later_calls_compile_nothing(name):
    f, assume = LOOPS[name]
    inverse, forward = jh.inverse_and_ildj(f, assume=assume), jax.jit(f)
    calls = [(forward(X, weights(i)), weights(i)) for i in range(2)]
    inverse(calls[0][0], w=calls[0][1])
    with compilations() as compiled:
        x, _ = inverse(calls[1][0], w=calls[1][1])
    assert not compiled
    same(x, X, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_nor_do_later_gradients(name):
    f, assume = LOOPS[name]
    y, later = jax.jit(f)(X, weights(0))[None], weights(1)

    @jax.grad
    def gradient(w):
        x, ildj = jh.inverse_and_ildj(f, assume=assume, event_ndims=1)(y, w=w)
        return x.sum() + ildj.sum()

    gradient(weights(0))
    with compilations() as compiled:
        got = gradient(later)
    assert not compiled
    same(got, jax.jit(gradient)(later), 1e-4)


@jax.custom_vjp
def steep(w):
    return w


steep.defvjp(lambda w: (w, w), lambda w, ct: (3 * jnp.sin(w) * ct,))
bent = jax.custom_jvp(lambda w: w)
bent.defjvp(lambda ws, dots: (bent(ws[0]), bent(ws[0]) ** 2 * dots[0]))


def with_rule(rule, wrap=lambda step: step):
    def f(x, w):
        return lax.scan(wrap(lambda x, w: (jnp.sinh(x * rule(w)), None)), x, w)[0]

    return f, ()


RULES = {
    "custom_vjp": with_rule(steep),
    "custom_jvp": with_rule(bent),
    "custom_vjp in a search": (lambda x, w: x + steep(w) * jnp.tanh(x), "monotone"),
    "custom_vjp in a contraction": (
        lambda x, w: x + jnp.tanh(x[::-1] * steep(w) + x.sum()) / 9,
        "contractive",
    ),
}
DERIVATIVES = {
    "grad": jax.grad,
    "hessian": jax.hessian,
    "reverse twice": lambda f: jax.jacrev(jax.grad(f)),
    "reverse of forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "forward twice": lambda f: jax.jacfwd(jax.jacfwd(f)),
}


def derived(f, assume, derivative):
    y = jax.jit(f)(X / 4, weights(0))

    def total(w):
        x, ildj = jh.inverse_and_ildj(f, assume=assume)(y, w=w)
        return x.sum() + ildj

    return DERIVATIVES[derivative](total)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "derivative"),
    [
        ("custom_vjp", "grad"),
        ("custom_vjp", "hessian"),
        ("custom_vjp", "reverse twice"),
        ("custom_jvp", "hessian"),
        ("custom_jvp", "forward twice"),
        ("custom_jvp", "reverse twice"),
        ("custom_jvp", "reverse of forward"),
        ("custom_vjp in a search", "hessian"),
        ("custom_vjp in a contraction", "grad"),
        ("cond", "reverse twice"),
    ],
)
def test_nor_do_second_derivatives_or_custom_rules(name, derivative):
    f, later = derived(*(LOOPS | RULES)[name], derivative), weights(1)
    f(weights(0))
    with compilations() as compiled:
        got = f(later)
    assert not compiled
    same(got, jax.jit(f)(later), 1e-4)


@pytest.mark.slow
def test_a_second_derivative_keeps_a_rule_that_remat_repeats():
    f = derived(*with_rule(bent, jax.checkpoint), "hessian")
    same(f(weights(1)), jax.jit(f)(weights(1)), 1e-4)


def test_nor_does_going_forwards_under_a_harvest():
    reap, w = jh.reap(jh.call_and_ldj(layers)), weights(0)
    reap(X, w=w)
    with compilations() as compiled:
        got = reap(X, w=w)
    assert not compiled
    same(got, jh.reap(layers)(X, w))


def test_nor_does_another_python_number():
    def f(x, shift):
        return lax.scan(lambda x, _: (2 * x + shift, None), x, length=2)[0]

    jh.inverse(f)(X, shift=0.25)
    with compilations() as compiled:
        got = jh.inverse(f)(X, shift=0.5)
    assert not compiled
    same(got, (X - 1.5) / 4)


def test_what_the_function_closes_over_may_change():
    array, held = np.ones(3, np.float32), {"number": 1.0, "bend": lambda x: x}

    def step(x, _):
        return held["bend"](x * array) + held["number"], None

    inverse = jh.inverse(f := lambda x: lax.scan(lambda *a: step(*a), x, length=2)[0])
    for change in (
        lambda: None,
        lambda: array.fill(2),
        lambda: held.update(number=0.25),
        lambda: held.update(bend=jnp.arcsinh),
    ):
        change()
        same(inverse(f(X)), X, 1e-5)


def test_a_rule_for_derivatives_may_change():
    def gradient(factor):
        scaled = jax.custom_jvp(lambda w: w)
        scaled.defjvp(lambda ws, dots: (ws[0], factor * dots[0]))

        def f(x, w):
            return lax.scan(lambda x, _: (x + scaled(w), None), x, length=2)[0]

        return jax.grad(lambda w: jh.inverse(f)(1.0, w=w))(1.0)

    same((gradient(1.0), gradient(3.0)), (-2.0, -6.0))


@pytest.mark.slow
def test_second_derivatives():
    def inverse(y):
        return jh.inverse(lambda x: x + jnp.exp(x))(y)

    same(jax.grad(jax.grad(inverse))(1.0), -1 / 8, 1e-5)


@pytest.mark.slow
def test_no_array_is_kept_alive():
    w = jnp.full(3, 1.5)
    jh.inverse(lambda x, w=w: 2 * searched(layers(x, w), w))(X + 99)
    alive = weakref.ref(w)
    del w
    gc.collect()
    assert alive() is None
