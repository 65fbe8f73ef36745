import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    append,
    clobber,
    count_to,
    jitted_or_not,
    loop,
    normal,
    refused,
    same,
    temporaries,
)
from jax import lax

import jaxharvest as jh

WS, X = normal(3, 4, 4) / 2, normal(4, seed=1)


def loss(ws, x, nudges=None):
    def layer(h, step):
        w, nudge = step
        a = append(jnp.tanh(h @ w)) + nudge
        return h + a * a.sum(), a

    h, values = lax.scan(layer, x, (ws, jnp.zeros((3, 4)) if nudges is None else nudges))
    return (h**2).sum(), values


def by_hand():
    (value, values), grads = jax.value_and_grad(loss, (0, 1, 2), has_aux=True)(
        WS, X, jnp.zeros((3, 4))
    )
    return value, values, grads[2], grads[:2]


def scalar(ws, x):
    return loss(ws, x)[0]


@pytest.mark.slow
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint])
@jitted_or_not
def test_values_and_gradients_at_each_step(wrap, inner):
    value, values, grads, arg_grads = by_hand()
    want = (value, {"h": values}, {"h": grads})
    with jax.checking_leaks():
        same(wrap(jh.reap_grads(inner(scalar)))(WS, X), want, rtol=1e-5)
    same(wrap(jh.reap_grads(inner(scalar), argnums=(0, -1)))(WS, X), (*want, arg_grads), rtol=1e-5)
    same(jh.reap_grads(inner(scalar), argnums=0)(WS, x=X)[3], arg_grads[0], rtol=1e-5)


@pytest.mark.slow
def test_select_and_reduce_apply_to_each_gradient():
    _, _, grads, _ = by_hand()
    stats = lambda g: {"norm": jnp.linalg.norm(g), "top": jnp.argmax(g)}  # noqa: E731
    got = jh.reap_grads(scalar, select={"h": jh.at[[2, 0], 1:]}, reduce=stats)(WS, X)[2]
    same(got, {"h": jax.vmap(stats)(grads[np.array([2, 0]), 1:])}, rtol=1e-5)
    same(jh.reap_grads(scalar, capacity=2)(WS, X)[2]["h"].values, grads[:2], rtol=1e-5)


def test_aux_may_be_anything():
    (value, aux), _, _ = jh.reap_grads(lambda x: (clobber(x) ** 2, (x, "text")), has_aux=True)(
        3.0 * jnp.ones(())
    )
    same(value, 9)
    assert aux == (3, "text")


def test_clobber_gives_the_gradient_of_the_execution_that_was_reaped():
    def f(x):
        return lax.scan(
            lambda h, i: (2 * jh.sow_cond(clobber(h), i < 2, "early"), None), x, jnp.arange(4)
        )[0]

    same(jh.reap_grads(f)(1.0), (16, {"h": 8, "early": 2}, {"h": 2, "early": 8}))


def test_unused_constant_and_integer_sites():
    def f(x):
        append(x, "unused")
        n, gain = jh.sow((3, 2.0), "static")
        return x * gain * jh.sow(jnp.ones(n, int), "ints").sum()

    _, _, grads = jh.reap_grads(f)(5.0)
    same((grads["unused"], grads["static"][1]), ([0], 15))
    assert (grads["static"][0].dtype, grads["ints"].dtype) == (jax.dtypes.float0,) * 2
    assert grads["ints"].shape == (3,)
    same(jh.reap_grads(f, allowlist="unused", reduce=jnp.exp)(5.0)[2], {"unused": [1]})


def test_bf16_and_complex_sites():
    def f(x):
        return jnp.real(jh.sow(x * 1j, "z") * 2j) + 3 * jh.sow(x.astype(jnp.bfloat16), "b").astype(
            float
        )

    grads = jh.reap_grads(f)(jnp.float32(1))[2]
    same(grads, {"z": 2j, "b": 3})
    assert grads["b"].dtype == jnp.bfloat16


@pytest.mark.slow
def test_under_vmap_either_way():
    def f(x):
        return lax.cond(x > 0, lambda: 3 * append(append(x)), lambda: 5 * append(x))

    xs, options = jnp.array([-1.0, 2.0]), {"capacity": 2}
    inside = jh.reap_grads(lambda xs: jax.vmap(f)(xs).sum(), **options)(xs)
    same(inside[2]["h"].values, [[5, 0], [3, 3]])
    same(inside[1:], jax.vmap(jh.reap_grads(f, **options))(xs)[1:])


def test_every_path_counts_when_an_inner_grad_recomputes_the_site():
    def penalty(x, mark=clobber):
        return jax.grad(jax.checkpoint(lambda x: jnp.sin(mark(x * x)) ** 2))(x) ** 2

    want = jax.grad(lambda nudge: penalty(0.7, lambda h: h + nudge))(0.0)
    same(jh.reap_grads(penalty)(0.7)[2], {"h": want}, rtol=1e-5)


@pytest.mark.slow
def test_gradients_can_be_differentiated_and_harvested_again():
    got = jax.grad(lambda ws: (jh.reap_grads(scalar)(ws, X)[2]["h"] ** 2).sum())(WS)
    at_sites = lambda ws: jax.grad(lambda n: loss(ws, X, n)[0])(jnp.zeros((3, 4)))  # noqa: E731
    same(got, jax.grad(lambda ws: (at_sites(ws) ** 2).sum())(WS), rtol=1e-4)

    def two_tags(x):
        return jh.sow(clobber(x) ** 2, "o", tag="outer")

    same(
        jh.harvest(jh.reap_grads(two_tags), tag="outer")({"o": lambda o: 2 * o}, 3.0),
        ((18, {"h": 3}, {"h": 12}), {"o": 18}),
    )
    same(
        jh.reap_grads(lambda x: jh.plant(two_tags)({"h": lambda h: 2 * h}, x))(3.0)[1:],
        ({"h": 6}, {"h": 12}),
    )


@pytest.mark.slow
def test_reduced_gradients_are_never_kept_whole():
    ws, x = normal(16, 16, 16), normal(1024, 16)

    def f(ws, x):
        return lax.scan(jax.checkpoint(lambda h, w: (append(jnp.tanh(h @ w)), None)), x, ws)[
            0
        ].sum()

    ours = jh.reap_grads(f, argnums=0, reduce=jnp.linalg.norm)
    assert temporaries(ours, ws, x) <= 1.1 * temporaries(jax.grad(f), ws, x)


@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        (lambda: jh.reap_grads(clobber)(jnp.ones(2)), ["one real float", "float32[2]"]),
        (lambda: jh.reap_grads(lambda x: (clobber(x), x))(1.0), ["a tuple", "has_aux=True"]),
        (lambda: jh.reap_grads(clobber, has_aux=True)(1.0), ["a pair"]),
        (lambda: jh.reap_grads(clobber, argnums=1)(1.0), ["1 positional"]),
        (lambda: jh.reap_grads(clobber, argnums="x"), ["an int or several"]),
        (lambda: jh.reap_grads(clobber, argnums=0)(1), ["only floats"]),
        (lambda: jh.reap_grads(count_to, capacity=2)(2.0), ["'h'", "`while_loop`", "`blocklist`"]),
        (lambda: jh.reap_grads(lambda x: loop(lambda x: jh.sow(x, "h"), x, 2))(1.0), ["strict"]),
        (
            lambda: jh.reap_grads(lambda x: jax.vmap(lambda y: y * clobber(x))(X).sum())(1.0),
            ["'h'", "same on every lane"],
        ),
    ],
)
def test_refusals(call, phrases):
    with refused(*phrases):
        call()
