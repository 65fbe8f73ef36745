"""Interval arithmetic on arrays: from bounds on the operands to bounds on the result.

It computes in NumPy, unless a bound is a JAX array. So the same code serves the planner, which
sees constants, and the checks that run with the program, on traced coefficients. An infinite bound
is never reached. Rounding is ignored.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def array_module(*arrays: Any) -> Any:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


class Curve(NamedTuple):
    """A function from `start` to `end` that, like its slope, is monotone on either side of 0.

    `value` and `slope` take the array module, and then the argument.
    """

    value: Callable[[Any, Any], Any]
    slope: Callable[[Any, Any], Any]
    start: float = -np.inf
    end: float = np.inf


class Interval(NamedTuple):
    """Inclusive bounds on each element of an array."""

    low: Any
    high: Any

    @staticmethod
    def of(low: Any, high: Any) -> "Interval":
        """A bound that came out as NaN, as from `inf - inf`, says nothing."""
        xp = array_module(low, high)
        return Interval(
            xp.where(xp.isnan(low), -np.inf, low), xp.where(xp.isnan(high), np.inf, high)
        )

    @staticmethod
    def around(points: Sequence[Any]) -> "Interval":
        xp = array_module(*points)
        return Interval.of(*(functools.reduce(f, points) for f in (xp.minimum, xp.maximum)))

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __add__(self, other: "Interval") -> "Interval":  # type: ignore[override]
        return Interval.of(self.low + other.low, self.high + other.high)

    def __mul__(self, other: "Interval") -> "Interval":  # type: ignore[override]
        xp = array_module(*self, *other)
        return Interval.around(
            [xp.where((x == 0) | (y == 0), 0, x * y) for x in self for y in other]
        )

    def unless(self, unbounded: Any) -> "Interval":
        xp = array_module(unbounded, *self)
        return Interval(
            xp.where(unbounded, -np.inf, self.low), xp.where(unbounded, np.inf, self.high)
        )

    def reciprocal(self) -> "Interval":
        xp, (low, high) = array_module(*self), self
        ends = xp.where(high == 0, -np.inf, 1 / high), xp.where(low == 0, np.inf, 1 / low)
        return Interval(*ends).unless((low < 0) & (high > 0))

    def through(
        self, f: Callable[..., Any], start: float = -np.inf, end: float = np.inf
    ) -> "Interval":
        """The values that `f` takes where it is defined. It is monotone on either side of 0."""
        xp = array_module(*self)
        points = (*self, xp.minimum(xp.maximum(self.low, 0), self.high))
        return Interval.around([f(xp, xp.minimum(xp.maximum(x, start), end)) for x in points])

    def logaddexp(self, other: "Interval") -> "Interval":
        return Interval.of(*map(array_module(*self, *other).logaddexp, self, other))

    def maximum(self, other: "Interval") -> "Interval":
        return Interval.of(*map(array_module(*self, *other).maximum, self, other))

    def minimum(self, other: "Interval") -> "Interval":
        return Interval.of(*map(array_module(*self, *other).minimum, self, other))

    def sine(self, phase: float) -> "Interval":
        """The values of `sin(x + phase)`."""
        xp, low, high = array_module(*self), self.low + phase, self.high + phase

        def reaches(turn: float) -> Any:
            first, last = (end / (2 * np.pi) - turn for end in (low, high))
            return (xp.floor(last) >= first) | (xp.maximum(-low, high) > 1e4)

        ends = Interval.around([xp.sin(low), xp.sin(high)])
        return Interval(
            xp.where(reaches(0.75), -1, ends.low), xp.where(reaches(0.25), 1, ends.high)
        )


def _special(name: str) -> Callable[[Any, Any], Any]:
    """A function that NumPy lacks."""
    slowly = np.vectorize(getattr(math, name), [float])
    return lambda xp, x: slowly(x) if xp is np else getattr(jax.lax, name)(x)


def power(n: float) -> Curve:
    return Curve(lambda xp, x: x**n, lambda xp, x: n * x ** (n - 1), 0 if n % 1 else -np.inf)


_erfc, _ERF = _special("erfc"), 2 / math.sqrt(math.pi)
CURVES = {
    "exp": Curve(lambda xp, x: xp.exp(x), lambda xp, x: xp.exp(x)),
    "exp2": Curve(lambda xp, x: xp.exp2(x), lambda xp, x: math.log(2) * xp.exp2(x)),
    "expm1": Curve(lambda xp, x: xp.expm1(x), lambda xp, x: xp.exp(x)),
    "log": Curve(lambda xp, x: xp.log(x), lambda xp, x: 1 / abs(x), 0),
    "log2": Curve(lambda xp, x: xp.log2(x), lambda xp, x: 1 / (math.log(2) * abs(x)), 0),
    "log1p": Curve(lambda xp, x: xp.log1p(x), lambda xp, x: 1 / (1 + x), -1),
    "sqrt": Curve(lambda xp, x: xp.sqrt(x), lambda xp, x: 0.5 / xp.sqrt(abs(x)), 0),
    "rsqrt": Curve(lambda xp, x: abs(x) ** -0.5, lambda xp, x: -0.5 * abs(x) ** -1.5, 0),
    "cbrt": Curve(lambda xp, x: xp.cbrt(x), lambda xp, x: xp.cbrt(x) ** -2 / 3),
    "square": power(2),
    "tanh": Curve(lambda xp, x: xp.tanh(x), lambda xp, x: xp.cosh(x) ** -2),
    "atanh": Curve(lambda xp, x: xp.arctanh(x), lambda xp, x: 1 / (1 - x * x), -1, 1),
    "sinh": Curve(lambda xp, x: xp.sinh(x), lambda xp, x: xp.cosh(x)),
    "cosh": Curve(lambda xp, x: xp.cosh(x), lambda xp, x: xp.sinh(x)),
    "asinh": Curve(lambda xp, x: xp.arcsinh(x), lambda xp, x: (1 + x * x) ** -0.5),
    "acosh": Curve(lambda xp, x: xp.arccosh(x), lambda xp, x: (x * x - 1) ** -0.5, 1),
    "atan": Curve(lambda xp, x: xp.arctan(x), lambda xp, x: 1 / (1 + x * x)),
    "asin": Curve(lambda xp, x: xp.arcsin(x), lambda xp, x: (1 - x * x) ** -0.5, -1, 1),
    "acos": Curve(lambda xp, x: xp.arccos(x), lambda xp, x: -((1 - x * x) ** -0.5), -1, 1),
    "logistic": Curve(lambda xp, x: 1 / (1 + xp.exp(-x)), lambda xp, x: xp.cosh(x / 2) ** -2 / 4),
    "erf": Curve(_special("erf"), lambda xp, x: _ERF * xp.exp(-x * x)),
    "erfc": Curve(_erfc, lambda xp, x: -_ERF * xp.exp(-x * x)),
    "ndtr": Curve(
        lambda xp, x: _erfc(xp, -x / 2**0.5) / 2, lambda xp, x: _ERF / 8**0.5 * xp.exp(-x * x / 2)
    ),
}
