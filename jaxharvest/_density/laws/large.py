"""Densities for large counts and shapes, where the terms of the usual formulas cancel.

In single precision those give `poisson(1e8)` a mass above 1. Here each is a product of Poisson
terms, in which Stirling's formula has taken out what cancels (Loader's saddle-point form).
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.scipy.special import gammaln

LARGE = 100


def beyond(size: Any, usual: Callable[..., Any], large: Callable[..., Any], *args: Any) -> Any:
    """`usual(*args)`, or `large(*args)` where `size` is large. The other gets harmless values."""
    is_large = size > LARGE
    small, big = ([jnp.where(own, x, 0.5) for x in args] for own in (~is_large, is_large))
    return jnp.where(is_large, large(*big), usual(*small))


def poisson_term(k: Any, mean: Any, excess: Any = None) -> Any:
    """`k log(mean) - mean - log(k!)` for a real `k`. `excess` is an exact `k - mean`."""
    excess, is_zero = k - mean if excess is None else excess, k == 0
    k, positive = jnp.where(is_zero, 1, k), jnp.where(is_zero, 1, mean)
    return jnp.where(is_zero, -mean, _off_its_mean(k, positive, excess) + _at_its_mean(k))


def large_poisson_term(k: Any, mean: Any) -> Any:
    """`poisson_term` for a `k` of 16 or more. It needs no `gammaln`, which is slow."""
    return _off_its_mean(k, mean, k - mean) + _stirling(k)


def _off_its_mean(k: Any, mean: Any, excess: Any) -> Any:
    """By how much the log-mass of `k` is higher at this mean than at a mean of `k`."""
    is_near = jnp.abs(excess) < mean / 2
    near = jnp.log1p(jnp.where(is_near, excess, 0) / jnp.where(is_near, mean, 1))
    return excess - k * jnp.where(is_near, near, jnp.log(k) - jnp.log(mean))


def _at_its_mean(k: Any) -> Any:
    few = jnp.where(k < 16, k, 1)
    exact = few * jnp.log(few) - few - gammaln(few + 1)
    return jnp.where(k < 16, exact, _stirling(jnp.where(k < 16, 16, k)))


def _stirling(k: Any) -> Any:
    r = 1 / k
    series = r * (1 / 12 - r**2 * (1 / 360 - r**2 * (1 / 1260 - r**2 / 1680)))
    return jnp.log(r / (2 * math.pi)) / 2 - series


def binomial_term(k: Any, rest: Any, p: Any) -> Any:
    """The mass of `k` successes and `rest` failures."""
    n, excess = k + rest, k * (1 - p) - rest * p
    both = poisson_term(k, n * p, excess) + poisson_term(rest, n * (1 - p), -excess)
    return both - _at_its_mean(n)


def multinomial_term(k: Any, p: Any) -> Any:
    n = k.sum(-1)
    return poisson_term(k, n[..., None] * p).sum(-1) - poisson_term(n, n)
