"""An inverse follows `lax.platform_dependent` on whatever platform it is lowered for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jitted_or_not, refused, same
from jax import lax

import jaxharvest as jh

X = jnp.array([0.5, 2.0])


def choosing(**branches):
    return lambda x: lax.platform_dependent(x, **branches)


def in_a_scan(f):
    return lambda x: lax.scan(lambda x, _: (f(x), None), x, length=1)[0]


def module(f, *platforms):
    return jax.export.export(jax.jit(f), platforms=platforms)(X).mlir_module()


@pytest.mark.sample(1)
@pytest.mark.parametrize("place", [lambda f: f, in_a_scan, jax.checkpoint, jax.vmap])
def test_each_platform_gets_the_inverse_of_its_own_branch(place):
    inverse = jh.inverse(place(choosing(cpu=jnp.exp, tpu=jnp.log, default=jnp.arctanh)))
    same(jax.jit(inverse)(X), np.log(X))
    operations = {"cpu": "stablehlo.log", "tpu": "stablehlo.exponential", "cuda": "stablehlo.tanh"}
    for platform, own in operations.items():
        text = module(inverse, platform)
        assert [name for name in operations.values() if name in text] == [own]


def test_so_does_the_log_det():
    f = jh.call_and_ldj(choosing(cpu=jnp.sinh, default=lambda x: x + 1), event_ndims=0)
    same(f(X)[1], np.log(np.cosh(X)))
    assert "stablehlo.log" in module(lambda x: f(x)[1], "cpu")
    assert "stablehlo.log" not in module(lambda x: f(x)[1], "tpu")


@pytest.mark.slow
@jitted_or_not
def test_a_branch_may_be_a_part_of_an_affine_region(wrap):
    part = choosing(cpu=lambda x: 2 * x[::-1], default=lambda x: 3 * x)
    same(wrap(jh.inverse(lambda x: x + part(x)))(X + 2 * X[::-1]), X)


def test_a_branch_with_no_inverse_is_refused_only_on_its_platform():
    inverse = jh.inverse(choosing(tpu=jnp.square, default=jnp.exp))
    same(jax.jit(inverse)(X), np.log(X))
    for f in (inverse, jax.vmap(inverse), jax.grad(lambda y: inverse(y).sum())):
        with refused("`square`", "is not injective", "tpu"):
            module(f, "cpu", "tpu")


def test_sites_are_reaped_once():
    def f(x):
        return choosing(cpu=jnp.exp, tpu=jnp.square)(jh.sow(2 * x, "h"))

    same(jax.jit(jh.reap(jh.inverse(f)))(X), {"h": np.log(X)})
