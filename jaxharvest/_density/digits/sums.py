"""Adds up offsets, and notices when their distances cancel until only rounding is left."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from .offsets import LOST, STEEPEST, Offset, only_slope

_MARGIN = 8  # A distance is kept if it is this many times the bound on its rounding.


def shares_of(terms: Offset, axes: Any) -> tuple[Any, Any]:
    """The terms' distances from their bases, divided by the largest, and the largest's log."""
    logs = jnp.where(terms.sign == 0, -jnp.inf, terms.log)
    largest = jnp.nan_to_num(_largest(logs, axes), neginf=0)
    return terms.sign * jnp.exp(logs - largest), largest


def _largest(logs: Any, axes: Any) -> Any:
    return lax.stop_gradient(logs).max(axes, keepdims=True, initial=-jnp.inf)


def rounding_of(terms: Offset) -> Any:
    """The logarithm of a bound on the error in each distance. That of `log` grows with it."""
    log = lax.stop_gradient(terms.log)
    relative = jnp.minimum(jnp.finfo(log.dtype).eps * (1 + jnp.abs(log)), 0.1 / _MARGIN)
    return jnp.where(
        terms.sign == 0, -jnp.inf, log + jnp.where(terms.is_lost(), 0, jnp.log(relative))
    )


def summed(terms: Offset, axes: Any) -> Offset:
    return _of_shares(terms, *shares_of(terms, axes), axes)


def stacked(*terms: Offset) -> Offset:
    fields = jnp.broadcast_arrays(*(field for term in terms for field in term))
    return Offset(*(jnp.stack(fields[i::3]) for i in range(3)))


def added(*terms: Offset) -> Offset:
    return summed(stacked(*terms), 0)


def of_multiples(terms: Offset, sizes: Any) -> Offset:
    """The sum on the first axis, with each distance times its size. A 0 keeps its derivative."""
    factors = Offset.of(lax.stop_gradient(sizes))
    scaled = Offset(terms.base, terms.sign * factors.sign, terms.log + factors.log)
    _, largest = shares_of(scaled, 0)
    relative = jnp.where(
        sizes == 0, jnp.minimum(terms.log - largest, STEEPEST), terms.log - largest
    )
    return _of_shares(scaled, terms.sign * sizes * jnp.exp(relative), largest, 0)


def _of_shares(terms: Offset, shares: Any, largest: Any, axes: Any) -> Offset:
    total = Offset.of(shares.sum(axes))
    total = Offset(terms.base.sum(axes), total.sign, total.log + largest.squeeze(axes))
    rounding = _largest(rounding_of(terms), axes).squeeze(axes)
    return checked(total, rounding, terms.is_lost().any(axes))


def checked(total: Offset, rounding: Any, has_lost_terms: Any) -> Offset:
    """A sum, marked as lost where its distance is no larger than `exp(rounding)` could make it.

    So is one whose bases add up to 1 only within their own rounding. Terms that cancel at 0 are
    left as floats leave them, since two equal numbers are meant to give 0.
    """
    miss, eps = lax.stop_gradient(1 - total.base), jnp.finfo(rounding.dtype).eps
    says = rounding > -jnp.inf
    is_one = says & (jnp.abs(miss) <= 4 * eps) & (total.log < math.log(4 * eps))
    rounding = jnp.where(is_one & (miss != 0), math.log(eps), rounding)
    total = total._replace(base=jnp.where(is_one, 1 + only_slope(total.base), total.base))
    is_gone = (total.sign == 0) | (total.log < rounding + math.log(_MARGIN))
    # It points out of [0, 1], so that nothing takes it for the distance of a probability.
    lost = Offset(total.base, jnp.where(total.base > 0, LOST, -LOST), rounding)
    return lost.where(says & is_gone & ((total.base != 0) | has_lost_terms), total)
