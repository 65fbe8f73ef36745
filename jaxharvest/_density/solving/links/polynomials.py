"""Multiplies out a sum whose two sides share a factor, as in `g * p + (1 - g) * q`.

Added up as numbers, `g` and `-g` would leave their rounding in the distance from 1, and in its
derivative. Here each factor is its base plus its distance. The coefficient of each product of
distances is computed from the bases, which are 0 or 1, so one that should vanish is exactly 0.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ...digits.offsets import NOTHING, Offset
from ...digits.sums import of_multiples
from ..knowledge import Knowledge, Var
from .terms import OffsetOf, Placed, literal, placed, value_of

Polynomial = dict[tuple[int, ...], float]  # The coefficient of each product of numbered factors.
_DEPTH = 6
_MOST_TERMS = 100  # Past it, the sum is added up as numbers.
_ONE: Polynomial = {(): 1.0}


def of_sum(known: Knowledge, var: Var, sign: int, offset_of: OffsetOf) -> Offset | None:
    """The offset of `x + sign * y` for the operands of `var`, or None if they share nothing."""
    formula, (x, y) = _Formula(), placed(known, var).operands()
    if not (shared := formula.inside(x) & formula.inside(y)):
        return None
    polynomial = _sum(formula.expanded(x, shared), formula.expanded(y, shared), sign)
    if sum(2 ** len(term) for term in polynomial) > _MOST_TERMS:
        return None
    uses = collections.Counter(i for term in polynomial for i in term)
    factors = {i: formula.factor(i, var, offset_of, n > 1) for i, n in uses.items()}
    return _evaluated(polynomial, factors, value_of(known, var))


def adds_up_to_one(terms: Iterable[Placed]) -> bool:
    formula = _Formula()
    total: Polynomial = {}
    for term in terms:
        total = _sum(total, formula.expanded(term, formula.inside(term)))
    return total == _ONE


class _Factor(NamedTuple):
    """The number `base + size * exp(log)`. A `size` of None stands for 0."""

    base: Any
    size: Any = None
    log: Any = 0.0


class _Formula:
    """Numbers the factors of a polynomial as they are met."""

    def __init__(self) -> None:
        self._met: list[Placed] = []
        self._numbers: dict[Placed, int] = {}

    def _number(self, x: Placed) -> int:
        if x not in self._numbers:
            alike = (i for i, other in enumerate(self._met) if _is_one_factor(x, other))
            self._numbers[x] = next(alike, len(self._met))
            if self._numbers[x] == len(self._met):
                self._met.append(x)
        return self._numbers[x]

    def inside(self, x: Placed, depth: int = _DEPTH) -> set[int]:
        """The factors that `x` would have if it were multiplied out in full."""
        if literal(x.known, x.var) is not None:
            return set()
        if not depth or not _is_polynomial(x):
            return {self._number(x)}
        return set().union(*(self.inside(own, depth - 1) for own in x.operands()))

    def expanded(self, x: Placed, shared: set[int], depth: int = _DEPTH) -> Polynomial:
        """`x`, multiplied out as far as the `shared` factors lie."""
        if (number := literal(x.known, x.var)) is not None:
            return {(): number}
        if depth and _is_polynomial(x) and self.inside(x, depth) & shared:
            operands = [self.expanded(own, shared, depth - 1) for own in x.operands()]
            if math.prod(map(len, operands)) <= _MOST_TERMS:
                return _OPERATIONS[x.eqn.primitive.name](*operands)
        own: Polynomial = {(i := self._number(x),): 1.0}
        return own if _has_minus(x) == _has_minus(self._met[i]) else _sum(_ONE, own, -1)

    def factor(self, i: int, result: Var, offset_of: OffsetOf, is_repeated: bool) -> _Factor:
        """A factor, in a shape that broadcasts to the result's.

        One that is in several terms gets a whole number as its base, even if it is near none.
        """
        x = self._met[i]
        value, own = value_of(x.known, x.var), offset_of(x.var)
        shape = [n if axis in x.labels else 1 for axis, n in enumerate(result.aval.shape)]
        if not (own or is_repeated):
            return _Factor(value.reshape(shape))
        own, value = own or NOTHING, jnp.where(jnp.isfinite(value), value, 0)
        plain, says = Offset(value, 0.0, 0.0), own.sign != 0
        if is_repeated:
            base = (value > 0.5).astype(value.dtype)
            plain, says = Offset(base, value - base, 0.0), says & (own.base == jnp.round(own.base))
        fields = own.where(jnp.broadcast_to(says, value.shape), plain)
        return _Factor(*(field.reshape(shape) for field in fields))


def _has_minus(x: Placed) -> bool:
    """Whether it is `sigmoid(-b)`, which is `1 - sigmoid(b)`."""
    return x.name == "logistic" and x.operands()[0].name == "neg"


def _is_one_factor(x: Placed, y: Placed) -> bool:
    if x.name == y.name == "logistic":
        x, y = ((own.operands()[0] if _has_minus(own) else own).operands()[0] for own in (x, y))
    return x.is_same(y)


def _is_polynomial(x: Placed) -> bool:
    if x.name == "div":
        return bool(literal(x.known, x.operands()[1].var))
    return x.eqn.params["y"] == 2 if x.name == "integer_pow" else x.name in _OPERATIONS


def _sum(a: Polynomial, b: Polynomial, sign: int = 1) -> Polynomial:
    total = {term: a.get(term, 0) + sign * b.get(term, 0) for term in a | b}
    return {term: k for term, k in total.items() if k}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = collections.defaultdict(float)
    for (s, j), (t, k) in itertools.product(a.items(), b.items()):
        total[tuple(sorted(s + t))] += j * k
    return _sum(total, {})


_OPERATIONS: dict[str, Callable[..., Polynomial]] = {
    "add": _sum,
    "sub": lambda a, b: _sum(a, b, -1),
    "neg": lambda a: _sum({}, a, -1),
    "mul": _product,
    "div": lambda a, number: _product(a, {(): 1 / number[()]}),
    **dict.fromkeys(["square", "integer_pow"], lambda a: _product(a, a)),
}


def _evaluated(polynomial: Polynomial, factors: dict[int, _Factor], like: Any) -> Offset:
    coefficients: dict[Sequence[int], Any] = collections.defaultdict(float)
    for term, k in polynomial.items():
        choices = ([False] if factors[i].size is None else [False, True] for i in term)
        for is_distance in itertools.product(*choices):
            bases = (factors[i].base for i, own in zip(term, is_distance, strict=True) if not own)
            coefficients[tuple(itertools.compress(term, is_distance))] += k * math.prod(bases)
    zeros = lax.full_like(like, 0)
    base = coefficients.pop((), 0.0) + zeros
    sizes = [k * math.prod(factors[i].size for i in t) + zeros for t, k in coefficients.items()]
    logs = [sum(factors[i].log for i in term) + zeros for term in coefficients]
    return of_multiples(base, jnp.stack([zeros, *sizes]), jnp.stack([zeros, *logs]))
