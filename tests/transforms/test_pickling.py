"""Every function that jaxharvest returns can be sent to another process."""

import cloudpickle
import jax
import jax.numpy as jnp
import pytest
from helpers import same

import jaxharvest as jh

X = jnp.array([1.0, 2.0])


def model(x):
    with jax.named_scope("layer"):
        return jnp.exp(jh.sow(2 * x, "h"))


def total(x):
    return model(x).sum()


def doubled():
    f = jh.custom_inverse(lambda x: 2 * x)
    f.def_inverse_unary(lambda y: y / 2)
    return f


CALLS = {
    "reap": lambda: (jh.reap(model), X),
    "call_and_reap": lambda: (jh.call_and_reap(model), X),
    "plant": lambda: (jh.plant(model), {"h": jh.at[0].set(0.0)}, X),
    "harvest": lambda: (jh.harvest(model), {"h": jh.on_grad(jnp.sin)}, X),
    "reap_grads": lambda: (jh.reap_grads(total), X),
    "sites": lambda: (lambda x, sites=jh.sites(model): sites(x)["h"].spec.shape, X),  # noqa: B008
    "tap": lambda: (jh.reap(jh.nest(jh.tap(model), scope="inner")), X),
    "sweep": lambda: (jh.sweep(total, "h", axes=0), X),
    "estimate": lambda: (jh.sweep(total, "h", axes=0, method="gradient"), X),
    "cut": lambda: (lambda x, cut=jh.cut(model, "h"): cut(x)[1](x), X),  # noqa: B008
    "first_nan": lambda: (jh.first_nan(model), X),
    "pure": lambda: (jh.state.pure(lambda x: jh.state.variable("v", lambda: 2.0) * x), {}, 0, X),
    "inverse": lambda: (jh.inverse(model), X),
    "ildj": lambda: (jh.ildj(model), X),
    "inverse_and_ildj": lambda: (jh.inverse_and_ildj(doubled()), X),
    "call_and_ldj": lambda: (jh.call_and_ldj(model), X),
}


@pytest.mark.unoptimised
@pytest.mark.parametrize("name", CALLS)
def test_a_copy_gives_the_same_result_before_and_after_a_call(name):
    f, *args = CALLS[name]()
    before, expected = cloudpickle.dumps((f, args)), f(*args)
    for data in (before, cloudpickle.dumps((f, args))):
        copy, given = cloudpickle.loads(data)
        same(copy(*given), expected)
