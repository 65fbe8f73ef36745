"""Adds up offsets, and notices when their distances cancel until only rounding is left."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from .offsets import STEEPEST, Offset, only_slope

_MARGIN = 50  # A distance is kept if it is this many times its own rounding.


def shares_of(terms: Offset, axes: Any) -> tuple[Any, Any]:
    """The terms' distances from their bases, divided by the largest, and the largest's log."""
    logs = jnp.where(terms.sign == 0, -jnp.inf, terms.log)
    largest = _largest(logs, axes)
    return terms.sign * jnp.exp(logs - largest), largest


def _largest(logs: Any, axes: Any) -> Any:
    return jnp.nan_to_num(lax.stop_gradient(logs).max(axes, keepdims=True), neginf=0)


def summed(terms: Offset, axes: Any) -> Offset:
    return _of_shares(terms.base.sum(axes), *shares_of(terms, axes), axes)


def added(a: Offset, b: Offset) -> Offset:
    fields = jnp.broadcast_arrays(*a, *b)
    return summed(Offset(*map(jnp.stack, zip(fields[:3], fields[3:], strict=True))), 0)


def of_multiples(base: Any, sizes: Any, logs: Any) -> Offset:
    """The offset of `base + (sizes * exp(logs)).sum(0)`. A size of 0 keeps its derivative."""
    largest = _largest(jnp.where(sizes == 0, -jnp.inf, logs + Offset.of(sizes).log), 0)
    relative = jnp.where(sizes == 0, jnp.minimum(logs - largest, STEEPEST), logs - largest)
    return _of_shares(base, sizes * jnp.exp(relative), largest, 0)


def _of_shares(base: Any, shares: Any, largest: Any, axes: Any) -> Offset:
    total, largest = Offset.of(shares.sum(axes)), largest.squeeze(axes)
    own = Offset(base, total.sign, total.log + largest)
    return checked(own, Offset(0.0, jnp.any(shares != 0, axes), largest))


def checked(total: Offset, largest: Offset) -> Offset:
    """A sum, with a stand-in for a distance that is lost in rounding.

    That is the rounding of the `largest` term, or of bases that add up to almost 1. The stand-in
    has the size of the rounding, so a distance that is added later swamps it. It points away from
    0, so at 1 it is not taken for the distance of a probability.
    """
    log, miss = lax.stop_gradient((largest.log, 1 - total.base))
    eps, says = jnp.finfo(log.dtype).eps, largest.sign != 0
    rounding = jnp.minimum(eps * (1 + jnp.abs(log)), 0.1 / _MARGIN)
    is_gone = (total.sign == 0) | (total.log < log + jnp.log(_MARGIN * rounding))
    stand_in = Offset(total.base, jnp.sign(total.base), log + jnp.log(rounding))
    total = stand_in.where(says & is_gone & (total.base != 0), total)
    is_one = says & (jnp.abs(miss) <= 4 * eps) & (total.log < math.log(4 * eps))
    at_one = total.where(miss == 0, Offset(1.0, 1.0, math.log(eps)))
    return at_one._replace(base=1 + only_slope(total.base)).where(is_one, total)
