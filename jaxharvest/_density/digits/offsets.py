"""Keeps the digits of a number that is very near another, as `sigmoid(30)` is to 1.

In floats that number is 1, and its distance from 1 is lost. But the distance is what a density
needs at the end of a support. So it travels beside the number, as a logarithm.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

STEEPEST = 40  # The logarithm of the largest slope whose square is still finite.
LOST = 2.0**-20


class Offset(NamedTuple):
    """The number `base + sign * exp(log)`. Where `sign` is 0 it says nothing, and is finite.

    A `sign` of the size `LOST` says that the distance is lost in a rounding of about `exp(log)`.
    Such a term adds next to nothing to a sum, and stays marked in a product.
    """

    base: Any
    sign: Any
    log: Any

    @classmethod
    def of(cls, x: Any) -> "Offset":
        """A plain number, with a base of 0."""
        says = jnp.isfinite(x) & (x != 0)
        sign = jnp.where(says, jnp.sign(lax.stop_gradient(x)), 0)
        return cls(0.0, sign, jnp.log(jnp.abs(jnp.where(says, x, 1))))

    def is_at(self, base: Any) -> Any:
        return (self.base == base) & (self.sign != 0)

    def is_lost(self) -> Any:
        return (self.sign != 0) & (jnp.abs(self.sign) < 1)

    def log_from(self, end: Any) -> Any:
        """`log`, with the derivative of a base that parameters have put at `end`."""
        shift = self.sign * only_slope(jnp.where(self.base == end, self.base - end, 0.0))
        return self.log + jnp.log1p(shift * jnp.exp(jnp.minimum(-self.log, STEEPEST)))

    def plus(self, k: Any) -> "Offset":
        return self._replace(base=self.base + k)

    def times(self, k: Any, log_size: Any) -> "Offset":
        """`log_size` is `log|k|`."""
        return Offset(self.base * k, self.sign * jnp.sign(k), self.log + log_size)

    def negated(self) -> "Offset":
        return Offset(-self.base, -self.sign, self.log)

    def where(self, condition: Any, other: "Offset") -> "Offset":
        return Offset(*(jnp.where(condition, a, b) for a, b in zip(self, other, strict=True)))

    def restored(self, value: Any) -> Any:
        """Its `value` in floats, with the digits that a cancellation took."""
        is_near = (self.sign != 0) & (self.log < -4)
        distance = self.sign * jnp.exp(jnp.where(is_near, self.log, 0))
        return jnp.where(is_near, self.base + distance, value)

    def overruling(self, value: Any) -> Any:
        """Its `value` in floats unless that is far off, as a ratio of rounded numbers may be."""
        says = (self.sign != 0) & (self.log < 2)  # A larger distance may cancel with the base.
        own = self.base + self.sign * jnp.exp(jnp.where(says, self.log, 0))
        return jnp.where(says & (jnp.abs(own - value) > 1e-4 * (1 + jnp.abs(value))), own, value)

    def from_zero(self, value: Any) -> "Offset":
        """The same number with a base of 0, given its `value` in floats."""
        own = self.is_at(0) | (jnp.isinf(value) & (self.sign != 0))  # An overflow swamps any base.
        rebased = Offset(0.0, self.sign, self.log_from(0))
        return rebased.where(own, Offset.of(jnp.where(own, 1, value)))


@jax.custom_jvp
def only_slope(x: Any) -> Any:
    """Zero, with the slope of `x`.

    A difference of numbers that compare equal will not do: a fused multiply-add may leave it
    nonzero.
    """
    return jnp.zeros_like(x)


only_slope.defjvps(lambda dot, _, x: dot)

NOTHING = Offset(0.0, 0.0, 0.0)


def quiet_exp(x: Any, exp: Callable[[Any], Any] = jnp.exp) -> Any:
    """`exp` or the like, with a slope of 0 where it overflows. An infinite one would spread NaN."""
    is_far = (jnp.abs(x) if exp is jnp.sinh else x) > jnp.log(jnp.finfo(x.dtype).max)
    return jnp.where(is_far, jnp.copysign(jnp.inf, x), exp(jnp.where(is_far, 0, x)))
