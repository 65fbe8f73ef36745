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


def check_derivatives(f, x, kwargs, **options):
    """The inverse undoes the function for any parameters, so `x` and the log-determinant are known
    functions of them. Their first and second derivatives must match, in both modes."""

    def ours(x, kwargs):
        found, ildj = jh.inverse_and_ildj(f, x, **options)(f(x, **kwargs), **kwargs)
        return jnp.sin(found).sum() + ildj + 2 * jh.call_and_ldj(f, **options)(x, **kwargs)[1]

    def exact(x, kwargs):
        return jnp.sin(x).sum() + log_det(f, x, **kwargs)

    def derivatives(g):
        gradient = jax.value_and_grad(g, (0, 1))
        return jax.jit(lambda *args: jax.jvp(gradient, args, args))(x, kwargs)

    with jax.enable_x64():
        same(jax.device_get(derivatives(ours)), jax.device_get(derivatives(exact)), 1e-7)


def each(f, y, **options):
    """Inverts each element on its own, so that an invalid one does not spoil the others."""
    return jax.device_get(jax.jit(jh.inverse_and_ildj(f, event_ndims=0, **options))(y))


def around(joins, dtype, count=40):
    """The floats next to each join, and some further off."""
    joins, info = np.asarray(joins, dtype)[:, None], np.finfo(dtype)
    steps = np.concatenate([np.arange(count), np.geomspace(count, 1 / info.eps / 8, count)])
    offsets = np.concatenate([-steps, steps]) * info.eps * np.maximum(np.abs(joins), 1e-3)
    return (joins + offsets).astype(dtype).ravel()
