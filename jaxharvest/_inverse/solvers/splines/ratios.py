"""Arithmetic on ratios of polynomials of degree 2 at most, whose coefficients are arrays.

A coefficient that is known to be 0 or 1 is a Python integer, and costs nothing.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

# Coefficients, from the constant term upwards.
Polynomial = tuple[Any, ...]


class NotRationalError(Exception):
    """A value is no ratio of quadratics."""


def _is(a: Any, number: int) -> bool:
    return type(a) is int and a == number


def plus(a: Any, b: Any) -> Any:
    return b if _is(a, 0) else a if _is(b, 0) else a + b


def times(a: Any, b: Any) -> Any:
    return 0 if _is(a, 0) or _is(b, 0) else b if _is(a, 1) else a if _is(b, 1) else a * b


def _sum(p: Polynomial, q: Polynomial) -> Polynomial:
    return tuple(itertools.starmap(plus, itertools.zip_longest(p, q, fillvalue=0)))


def _product(p: Polynomial, q: Polynomial) -> Polynomial:
    if len(p) + len(q) > 4:
        raise NotRationalError
    rows = ((0,) * i + tuple(times(a, b) for b in q) for i, a in enumerate(p))
    return functools.reduce(_sum, rows)


def padded(p: Polynomial, length: int = 3) -> Polynomial:
    return (*p, *[0] * (length - len(p)))


def horner(p: Polynomial, u: Any) -> Any:
    return functools.reduce(lambda total, a: plus(a, times(total, u)), reversed(p))


def roots(p: Polynomial) -> list[Any]:
    """One that does not exist is NaN or infinite."""
    if len(p) < 3:
        return [-jnp.asarray(p[0]) / p[1]] if len(p) == 2 else []
    c, b, a = p
    half = -(b + jnp.where(b < 0, -1, 1) * jnp.sqrt(b * b - 4 * a * c)) / 2
    return [c / half, half / a]


def signs(p: Polynomial, slack: Polynomial, low: Any, high: Any) -> tuple[Any, Any]:
    """Whether it is positive somewhere between two finite ends, and whether it is negative.

    Each coefficient may be off by its `slack`.
    """
    (_, b, a), points = padded(p), [low, high]
    if not _is(a, 0):
        vertex = -b / (2 * a)  # It may be NaN, and `fmax` costs several selections.
        points.append(jnp.where(vertex > low, jnp.where(vertex < high, vertex, high), low))

    def passes(sign: int, u: Any) -> Any:
        errors = (
            jnp.where(u < 0, -s, s) if i == 1 and not _is(s, 0) else s for i, s in enumerate(slack)
        )
        return ~(jnp.asarray(horner(_sum(_product((sign,), p), tuple(errors)), u)) >= 0)

    up, down = ([passes(sign, u) for u in points] for sign in (-1, 1))
    return functools.reduce(jnp.logical_or, up), functools.reduce(jnp.logical_or, down)


class Ratio(NamedTuple):
    """`base + top(u) / bottom(u)`. The `base` stays apart, so that it swamps no small change."""

    top: Polynomial
    bottom: Polynomial = (1,)
    base: Any = 0

    @property
    def is_polynomial(self) -> bool:
        return len(self.bottom) == 1

    @property
    def is_constant(self) -> bool:
        return len(self.top) == len(self.bottom) == 1

    @property
    def numerator(self) -> Polynomial:
        """That of the whole value, with its `base`."""
        return _sum(self.top, () if _is(self.base, 0) else _product((self.base,), self.bottom))

    def __call__(self, u: Any) -> Any:
        top = horner(self.top, u)
        return top if self.is_polynomial else plus(self.base, top / horner(self.bottom, u))

    def __neg__(self) -> "Ratio":
        return self * Ratio((-1,))

    def __add__(self, other: "Ratio") -> "Ratio":  # type: ignore[override]
        if self.is_polynomial and other.is_polynomial:
            return Ratio(_sum(self.top, other.top))
        for a, b in ((self, other), (other, self)):
            if b.is_constant:
                return a._replace(base=plus(a.base, b.top[0]))
        top = _sum(_product(self.top, other.bottom), _product(other.top, self.bottom))
        return Ratio(top, _product(self.bottom, other.bottom), plus(self.base, other.base))

    def __mul__(self, other: "Ratio") -> "Ratio":  # type: ignore[override]
        for a, b in ((self, other), (other, self)):
            if b.is_constant:
                return Ratio(_product(a.top, b.top), a.bottom, times(a.base, b.top[0]))
        return Ratio(_product(self.numerator, other.numerator), _product(self.bottom, other.bottom))

    def __truediv__(self, other: "Ratio") -> "Ratio":
        if not other.is_constant:
            return self * Ratio(other.bottom, other.numerator)
        base, *top = (a if _is(a, 0) else a / other.top[0] for a in (self.base, *self.top))
        return Ratio(tuple(top), self.bottom, base)

    def slope(self) -> tuple[Polynomial, Polynomial]:
        """The slope times `bottom**2`, and its coefficients as they are without cancellation."""
        top, bottom = padded(self.top), padded(self.bottom)
        terms = [
            (times(j - i, times(top[j], bottom[i])), times(j - i, times(top[i], bottom[j])))
            for i, j in ((0, 1), (0, 2), (1, 2))
        ]
        sizes = tuple(plus(abs(a), abs(b)) for a, b in terms)
        return tuple(plus(a, -b) for a, b in terms), sizes

    def solved(self, y: Any, sign: Any) -> Any:
        """The `u` at which it is `y`, and has a slope of this sign times that of `bottom`."""
        c, b, a = padded(_sum(self.top, _product((self.base - y,), self.bottom)))
        if _is(a, 0):
            return -c / b
        root = sign * jnp.sqrt(jnp.maximum(b * b - 4 * a * c, 0))
        return jnp.where(sign * b > 0, -c / (b / 2 + root / 2), (root - b) / (2 * a))


def combined(f: Callable[..., Any], ratios: Sequence[Ratio]) -> Ratio:
    """Applies a function that only moves or selects elements to each coefficient."""

    def each(*own: Any) -> Any:
        return own[0] if type(own[0]) is int and all(_is(a, own[0]) for a in own) else f(*own)

    def polynomial(ps: Sequence[Polynomial]) -> Polynomial:
        return tuple(itertools.starmap(each, itertools.zip_longest(*ps, fillvalue=0)))

    tops, bottoms, bases = zip(*ratios, strict=True)
    return Ratio(polynomial(tops), polynomial(bottoms), each(*bases))


def chosen(condition: Any, a: Ratio, b: Ratio) -> Ratio:
    return combined(functools.partial(jnp.where, condition), (a, b))
