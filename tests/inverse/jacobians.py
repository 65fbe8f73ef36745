"""The oracle for inversion: `jacfwd` and `slogdet` on the function itself, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import same
from jax.flatten_util import ravel_pytree

import jaxharvest as jh


def points(*shape, seed=0, low=-1.5, high=1.5):
    return np.random.default_rng(seed).uniform(low, high, shape)


def matrix(*shape, seed=0):
    """Square in its last two axes, dense and well conditioned."""
    rng = np.random.default_rng(seed)
    return np.linalg.qr(rng.normal(size=shape))[0] * rng.uniform(0.6, 1.7, shape[-1])


def log_det(f, *xs, **kwargs):
    flat, unravel = ravel_pytree(xs)
    jacobian = jax.jacfwd(lambda v: ravel_pytree(f(*unravel(v), **kwargs))[0])(flat)
    return jnp.linalg.slogdet(jacobian)[1]


def results(f, xs, kwargs, options):
    y = f(*xs, **kwargs)
    backwards = jh.inverse_and_ildj(f, *xs, **options)(y, **kwargs)
    return y, backwards, jh.call_and_ldj(f, **options)(*xs, **kwargs)


def check(f, *xs, kwargs=None, expected=None, tolerance=1e-9, **options):
    """Checks both directions. The keywords are traced."""

    @jax.jit
    def everything(xs, kwargs):
        ldj = log_det(f, *xs, **kwargs) if expected is None else expected
        return ldj, results(f, xs, kwargs, options)

    with jax.enable_x64():
        ldj, (y, backwards, forwards) = jax.device_get(everything(xs, kwargs or {}))
    assert np.isfinite(ldj)
    same(backwards, (xs[0] if len(xs) == 1 else xs, -ldj), tolerance)
    same(forwards, (y, ldj), tolerance)


def table(cases):
    """`pytest.mark.parametrize` arguments for a dict of cases."""
    return dict(argnames="case", argvalues=list(cases.values()), ids=list(cases))
