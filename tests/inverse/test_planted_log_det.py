"""A plant around an inversion gives the log-determinant of what is computed, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, jitted_or_not, refused, same
from jacobians import log_det
from jax import lax

import jaxharvest as jh

X = jnp.array([0.3, -0.7, 1.1, 0.9])


def doubled(x):
    return 2 * jh.sow(x, "h")


@jitted_or_not
def test_the_edit_has_its_share(wrap):
    plants = {"h": lambda h: 3 * h}
    same(jh.plant(wrap(jh.call_and_ldj(doubled)))(plants, 1.0), (6.0, np.log(6)))
    same(jh.plant(wrap(jh.inverse_and_ildj(doubled)))(plants, 2.0), (3.0, np.log(1.5)))


def coupling(x):
    a, b = jh.sow((jnp.sinh(x[:2]), x[2:]), "pair")
    return jnp.concatenate([a, jh.sow(b, "half") * jnp.exp(jh.sow(jnp.sin(a), "scale"))])


def layers(x):
    return lax.scan(lambda x, w: (jnp.arcsinh(append(w * x)), None), x, jnp.array([2.0, 0.5]))[0]


def branches(x):
    return lax.cond(X[0] > 0, doubled, lambda x: jh.sow(x, "h"), x)


CASES = {
    "mixing": (doubled, {"h": lambda h: jnp.cumsum(jnp.sinh(h))}),
    "one element": (doubled, {"h": jh.at[1].multiply(5.0)}),
    "shift": (doubled, {"h": jh.at[...].add(1.0)}),
    "gradient": (doubled, {"h": jh.on_grad(lambda g: g)}),
    "leaves": (coupling, {"pair": lambda p: (3 * p[0], p[1] * jnp.exp(p[0]))}),
    "a half": (coupling, {"half": jnp.sinh}),
    "conditioner": (coupling, {"scale": jnp.ones(2)}),
    "steps": (layers, {"h": jh.indexed(lambda h, step: jnp.arcsinh(h) * (step + 2))}),
    "one step": (layers, {"h": jh.at[1].multiply(3.0)}),
    "cond": (branches, {"h": jnp.sinh}),
    "remat": (jax.checkpoint(doubled), {"h": jnp.sinh}),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("inversion", [jh.call_and_ldj, jh.inverse_and_ildj])
@pytest.mark.parametrize("name", CASES)
def test_it_is_that_of_the_jacobian(name, inversion):
    f, plants = CASES[name]

    def planted(x):
        return jh.plant(inversion(f))(plants, x)

    value, got = jax.jit(planted)(X)
    if inversion is jh.call_and_ldj:
        same(value, jax.jit(lambda x: jh.plant(f)(plants, x))(X))
    jacobian = jax.jit(jax.jacrev(lambda x: planted(x)[0]))(X)
    same(got, np.linalg.slogdet(jacobian)[1], 1e-5)


def test_plants_of_two_harvests_add_up():
    def inner(x):
        return jh.plant(jh.call_and_ldj(doubled))({"h": lambda h: 3 * h}, x)

    same(jh.plant(inner)({"h": jnp.exp}, 0.5), (2 * np.exp(1.5), np.log(6) + 1.5))


@pytest.mark.parametrize("inside", [True, False])
def test_its_gradient(inside):
    def ldj(x):
        return jh.call_and_ldj(lambda x: jnp.exp(jh.sow(x, "h")))(x)[1]

    plants = {"h": jnp.sinh}
    if inside:
        got = jax.jit(lambda x: jh.plant(jax.grad(ldj))(plants, x))(X)
    else:
        got = jax.jit(jax.grad(lambda x: jh.plant(ldj)(plants, x)))(X)
    same(got, np.cosh(X) + np.tanh(X), 1e-5)


@pytest.mark.slow
def test_each_event_and_each_element_has_its_own():
    plants, terms = {"h": jnp.sinh}, np.log(2 * np.cosh(X))
    same(jh.plant(jh.call_and_ldj(doubled, event_ndims=0))(plants, X)[1], terms)
    same(jh.plant(jh.call_and_ldj(doubled, reduce_ildj=False))(plants, X)[1], terms)
    got = jh.plant(jh.ildj(doubled, reduce_ildj=False))(plants, 2 * X)
    same(got, np.log(np.cosh(X) / 2))
    with refused("'h'", "reduce_ildj=False", "moves or mixes"):
        jh.plant(jh.call_and_ldj(doubled, reduce_ildj=False))({"h": jnp.flip}, X)


def test_an_edit_that_turns_out_singular_is_invalid():
    planted = jax.jit(lambda c: jh.plant(jh.call_and_ldj(doubled))({"h": lambda h: c * h}, 1.0)[1])
    same(planted(3.0), np.log(6))
    assert np.isnan(planted(0.0))


@pytest.mark.parametrize("inversion", [jh.call_and_ldj, jh.inverse_and_ildj, jh.ildj])
@pytest.mark.parametrize("plant", [X, jnp.square, jh.at[0].set(0.0)])
def test_an_edit_that_loses_information_is_refused(inversion, plant):
    with refused("'h'", __file__, "one-to-one"):
        jh.plant(inversion(doubled))({"h": plant}, X)


def with_a_rule(x):
    f = jh.custom_inverse(doubled)
    f.def_inverse_unary(lambda y: y / 2)
    return f(x)


UNSEEN = {
    "affine region": lambda x: x + jnp.roll(jh.sow(x, "h"), 1) / 2,
    "search": lambda x: x + jnp.tanh(jh.sow(x, "h")),
    "autoregression": lambda x: x * jnp.exp(jh.sow(jnp.append(0, jnp.sin(x[:-1])), "h")),
    "vmap": jax.vmap(doubled),
    "vmapped autoregression": lambda x: (
        x + jax.vmap(lambda h: jh.sow(jnp.sin(h), "h"))(jnp.append(0, x[:-1]))
    ),
    "custom inverse": with_a_rule,
    "a leaf twice": lambda x: jh.sow([x, x], "h")[0],
}


@pytest.mark.parametrize("inversion", [jh.call_and_ldj, jh.inverse_and_ildj])
@pytest.mark.parametrize("name", UNSEEN)
@pytest.mark.sample(2)
def test_an_edit_that_the_plan_cannot_see_is_refused(name, inversion):
    with refused("'h'", "put the plant inside"):
        jh.plant(inversion(UNSEEN[name]))({"h": lambda h: jax.tree.map(jnp.flip, h)}, X)


@pytest.mark.slow
def test_inside_the_plant_is_a_part_of_the_function():
    def f(x):
        return jh.plant(UNSEEN["affine region"])({"h": lambda h: 3 * h}, x)

    same(jh.call_and_ldj(f)(X)[1], log_det(f, X), 1e-5)


def test_a_given_inverse_does_not_hold_for_an_edited_body():
    with refused("'h'", "`custom_inverse` takes no plant"):
        jh.inverse(lambda x: jh.plant(with_a_rule)({"h": jnp.sinh}, x))(X)


def scoped(x):
    a, b = x
    with jax.named_scope("net"):
        shift = jnp.sin(a)
    with jax.named_scope("scale"):
        b = 2 * (b + shift)
    return jnp.stack([a, b])


def test_a_tapped_site_is_as_a_sown_one():
    planted = jh.plant(jh.call_and_ldj(jh.tap(scoped)))
    same(planted({"scale": lambda h: 3 * h}, X[:2])[1], np.log(6))


@pytest.mark.parametrize("inversion", [jh.call_and_ldj, jh.inverse_and_ildj])
def test_a_tap_around_the_inversion_reaches_only_conditioners(inversion):
    planted, factor = (
        jh.plant(jh.tap(inversion(scoped))),
        2 if inversion is jh.call_and_ldj else 0.5,
    )
    same(planted({"net": 0.0}, X[:2]), ([X[0], factor * X[1]], np.log(factor)))
    with refused("'scale'", "Put `tap` inside"):
        planted({"scale": lambda h: 3 * h}, X[:2])
