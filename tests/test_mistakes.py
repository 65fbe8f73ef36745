"""What a new user may write first. Each message names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jax import lax
from jax.experimental import jet
from jax.extend.core import jaxpr_as_fun

import jaxharvest as jh
from jaxharvest import state

X = jnp.ones(3)


def f(x):
    return jh.sow(2 * x, "h").sum()


MISTAKES = {
    "jh.plant(f)(plants, x)": lambda: jh.plant(f, plants={"h": 0}),
    "closest are: argnums": lambda: jh.reap_grads(f, argnum=0),
    "closest are: has_aux": lambda: jh.call_and_ldj(f, hasaux=True),
    "closest are: axes": lambda: jh.sweep(f, "h", axes=0, axis=0),
    "a `reap` inside has taken them": lambda: jh.reap(jh.reap(f))(X),
    "`def_inverse_unary` takes a function, but got 1. (": lambda: jh.custom_inverse(
        f
    ).def_inverse_unary(1),
    "`init(keys, *args)` after `unzip`": lambda: state.unzip(f)[0](X),
    "`domain` must be a pair": lambda: jh.inverse(f, domain=jnp.array(1.0)),
    "`@jh.sowing()`": lambda: jh.sowing(f)(X),
    "`with jh.sowing():`": lambda: jh.sowing(lambda: 0)(),
    "What is known goes in as a keyword": lambda: jh.inverse(lambda x, w: x * w)(X, 2.0),
    "Pass only its results": lambda: jh.inverse(lambda x, w: x * w, X, 2.0)(X, 2.0),
    "is known goes in as a keyword": lambda: jh.ildj(lambda x, w: x * w, event_ndims=1)(X, 2.0),
    "as in `jh.collect(f, batches, path)`": lambda: jh.collect([X], f, "unused"),
    "as in `state.unzip(f)[0](keys, x)`": lambda: state.unzip(X),
    "array of int64, which JAX cannot take as an array. Set `jax_enable_x64`": lambda: jh.reap(
        lambda: jh.sow(np.array([2**40]), "h")
    )(),
    "array of datetime64[s], which JAX cannot take as an array. Cast it": lambda: jh.reap(
        lambda: jh.sow(np.zeros(2, "M8[s]"), "h")
    )(),
    "The function comes first": lambda: jh.interop.numpyro_transform(X, jnp.exp),
}
SIGNATURES = {
    "takes square brackets": lambda: jh.at(0),
    "wrap it in `jh.indexed`": lambda: jh.plant(f)({"h": lambda h, i: h}, X),
    "The state comes before": lambda: jh.handle(f, {})(X),
    "Close over what else": lambda: jh.interop.numpyro_transform(lambda x, w: x * w, X),
    "1 operands and the keywords ['accuracy']": lambda: jh.handle(
        jnp.sin, {lax.sin_p: lambda n, x: (x, n)}
    )(0, X),
    "with 1 positional arguments": lambda: jh.inverse(lambda a, b: a + b)(X),
    "with 2 positional arguments": lambda: jh.inverse(jnp.exp)(X, X),
    "unexpected keyword argument 'gain'": lambda: jh.ildj(lambda x: x)(X, gain=2),
    "write `lambda: init(state.next_key())`": lambda: state.pure(state.variable)(
        {}, 0, "w", lambda key: X
    ),
}


@pytest.mark.parametrize(("message", "call"), {**MISTAKES, **SIGNATURES}.items())
def test_the_message_names_the_cause(message, call):
    with refused(message) as caught:
        call()
    assert isinstance(caught.value, TypeError) == (message in SIGNATURES)


@pytest.mark.parametrize(
    ("transform", "own"),
    [
        *((g, []) for g in (jh.reap, jh.call_and_reap, jh.plant, jh.harvest, jh.reap_grads)),
        *((g, []) for g in (jh.nest, jh.first_nan, jh.call_and_ldj)),
        *((g, []) for g in (state.pure, state.unzip)),
        *((g, ["h"]) for g in (jh.sites, jh.tap, jh.sweep, state.value_and_grad)),
        (jh.handle, [{}]),
    ],
)
def test_arguments_that_are_meant_for_the_second_call(transform, own):
    with refused(f"got {len(own) + 2} positional", f".{transform.__name__}(", __file__) as caught:
        transform(f, *own, X)
    assert isinstance(caught.value, TypeError)
    with refused("takes a function", "not its result", f".{transform.__name__}("):
        transform(f(X), *own)


def test_sowing_decorates_a_function_and_takes_one_as_a_tag():
    @jh.sowing(f)
    def traced():
        return jax.make_jaxpr(lambda x: jh.sow(2 * x, "h", tag=f))(X)

    for _ in range(2):
        same(jh.reap(jaxpr_as_fun(traced()), tag=f)(X), {"h": 2 * X})


def test_a_type_error_inside_the_function_is_left_alone():
    with pytest.raises(TypeError, match="has no len") as caught:
        jh.inverse(lambda x: x * len(1))(X)
    assert not isinstance(caught.value, jh.HarvestError)


def test_at_says_what_it_has():
    with pytest.raises(AttributeError, match=r"no 'apply'.*`\.map`"):
        jh.at[0].apply(jnp.sin)
    with pytest.raises(AttributeError, match="Index it first"):
        jh.at.set(0)
    with pytest.raises(TypeError, match="not iterable"):
        list(jh.at)


@pytest.mark.parametrize("dtype", [">f4", ">i2", ">f8", ">i8"])
def test_an_array_may_be_big_endian(dtype):
    got = jh.reap(lambda: jh.sow(np.arange(3).astype(dtype), "h"))()["h"]
    assert (got.tolist(), got.dtype) == ([0, 1, 2], jnp.asarray(np.zeros(1, dtype[1:])).dtype)


def test_a_domain_may_be_an_array():
    same(jh.inverse(jnp.square, domain=jnp.array([0.0, 5.0]))(4.0), 2.0)


def test_under_jet_a_site_is_reaped_but_not_planted():
    def expanded(x):
        return jet.jet(f, (x,), ((x, x),))

    same(jh.call_and_reap(expanded)(X)[1], {"h": 2 * X})
    same(tuple(jh.call_and_reap(expanded)(X)[0][1]), (6.0, 6.0))
    with refused("Site 'h'", "under `jet`"):
        jh.plant(expanded)({"h": 0.0}, X)
