"""Without `jit`, an adapter's distribution function compiles its search once."""

import warnings

import jax
import jax.numpy as jnp
import pytest
from helpers import compilations, same

import jaxharvest as jh

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import numpyro.distributions as dist


def cdf(y, scale):
    transform = jh.interop.numpyro_transform(lambda x: jnp.exp(scale * x), 0.0)
    return dist.TransformedDistribution(dist.Normal(), transform).cdf(y)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.grad(f, 1)], ids=["value", "grad"])
def test_later_calls_compile_nothing(wrap):
    y, first, second = map(jnp.float32, (2, 1, 3))
    wrap(cdf)(y, first)
    with compilations() as compiled:
        found = wrap(cdf)(y, second)
    assert not compiled
    same(found, wrap(lambda y, scale: dist.LogNormal(0, scale).cdf(y))(y, second), 1e-5)
