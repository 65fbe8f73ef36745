"""Multiplies out a sum whose two sides share a factor, as in `g * p + (1 - g) * q`.

Added up as numbers, `g` and `-g` would leave their rounding in the distance from 1, and in its
derivative. Here each factor is its base plus its distance. The coefficient of each product of
distances is computed from the bases, which are 0 or 1, so one that should vanish is exactly 0.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ...digits.offsets import NOTHING, Offset
from ...digits.sums import of_multiples, stacked
from ..knowledge import Knowledge, Var
from .terms import OffsetOf, Placed, literal, placed, value_of

Polynomial = dict[tuple[int, ...], float]  # The coefficient of each product of numbered factors.
_MOST_TERMS = 100  # Past it, the sum is added up as numbers.
_ONE: Polynomial = {(): 1.0}


def of_sum(known: Knowledge, var: Var, sign: int, offset_of: OffsetOf) -> Offset | None:
    """The offset of `x + sign * y` for the operands of `var`, or None if they share nothing."""
    formula = _Expansion(sides := placed(known, var).operands())
    if not {*formula.parts(sides[0])} & {*formula.parts(sides[1])}:
        return None
    x, y = map(formula.expanded, sides)
    polynomial = _sum(x, y, sign)
    if sum(2 ** len(term) for term in polynomial) > _MOST_TERMS:
        return None
    uses = collections.Counter(i for term in polynomial for i in term)
    factors = {i: formula.factor(i, var, offset_of, n > 1) for i, n in uses.items()}
    return _evaluated(polynomial, factors, value_of(known, var))


def adds_up_to_one(terms: Sequence[Placed]) -> bool:
    return functools.reduce(_sum, map(_Expansion(terms).expanded, terms)) == _ONE


class _Factor(NamedTuple):
    """The number `base + size * sign * exp(log)`. A `size` of None stands for 0."""

    base: Any
    sign: Any = 1.0
    log: Any = 0.0
    size: Any = None


class _Reach(NamedTuple):
    """How far a formula is still followed: to a sum of products of sums, and no further.

    Otherwise each step of an unrolled loop would multiply out the steps before it.
    """

    depth: int
    kinds: tuple[str, ...]

    def into(self, x: Placed) -> "_Reach | None":
        """The reach for the operands of `x`, or None if it counts as one factor."""
        if not (self.depth and _is_polynomial(x)):
            return None
        kinds, kind = self.kinds, "sum" if x.name in ("add", "sub") else "product"
        is_scaling = x.name == "neg" or any(literal(x.known, v.var) for v in x.operands())
        if kind != kinds[0] and (kind == "sum" or not is_scaling):
            kinds = kinds[1:]
        return _Reach(self.depth - 1, kinds) if kinds else None


_START = _Reach(8, ("sum", "product", "sum"))


class _Expansion:
    """The terms of a sum, with a number for each of their parts. Alike parts have one number."""

    def __init__(self, terms: Sequence[Placed]) -> None:
        self._met: list[Placed] = []
        self._numbers: dict[Placed, int] = {}
        uses = collections.Counter(i for term in terms for i in self.parts(term))
        self._repeated = {i for i, count in uses.items() if count > 1}

    def _number(self, x: Placed) -> int:
        if x not in self._numbers:
            alike = (i for i, other in enumerate(self._met) if _relation(x, other))
            self._numbers[x] = next(alike, len(self._met))
            if self._numbers[x] == len(self._met):
                self._met.append(x)
        return self._numbers[x]

    def parts(self, x: Placed, reach: _Reach = _START) -> Iterator[int]:
        """The numbers of `x` and of all within reach that it is a polynomial of."""
        if literal(x.known, x.var) is None:
            yield self._number(x)
            if rest := reach.into(x):
                for own in x.operands():
                    yield from self.parts(own, rest)

    def expanded(self, x: Placed, reach: _Reach = _START) -> Polynomial:
        """`x`, multiplied out as far as the parts that are repeated."""
        if (number := literal(x.known, x.var)) is not None:
            return {(): number}
        i, *inside = self.parts(x, reach)
        is_factor = i in self._repeated and not _is_complement(x)
        if not is_factor and self._repeated & {*inside} and (rest := reach.into(x)):
            operands = [self.expanded(own, rest) for own in x.operands()]
            if math.prod(map(len, operands)) <= _MOST_TERMS:
                return _OPERATIONS[x.eqn.primitive.name](*operands)
        own: Polynomial = {(i,): 1.0}
        return _sum(_ONE, own, -1) if _relation(x, self._met[i]) < 0 else own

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
        base, size, says = value, jnp.zeros_like(value), own.sign != 0
        if is_repeated:
            base = (value > 0.5).astype(value.dtype)
            size, says = value - base, says & (own.base == jnp.round(own.base))
        says = jnp.broadcast_to(says, value.shape)
        fields = *own.where(says, Offset(base, 1.0, 0.0)), jnp.where(says, 1, size)
        return _Factor(*(field.reshape(shape) for field in fields))


def _is_complement(x: Placed) -> bool:
    return x.name == "sub" and literal(x.known, x.operands()[0].var) == 1


def _relation(x: Placed, y: Placed) -> int:
    """1 if `x` is `y`, -1 if it is `1 - y`, and otherwise 0.

    It finds those that multiplying out does not show: `sigmoid(-b)`, and `(1 - g)[i]`.
    """
    if x.is_same(y):
        return 1
    if x.name == y.name == "logistic":
        (x,), (y,) = x.operands(), y.operands()
        pairs = (x, y), (y, x)
        return -any(a.name == "neg" and a.operands()[0].is_same(b) for a, b in pairs)
    if not x.picks_as(y):
        return 0
    x, y = (placed(own.known, own.eqn.invars[0]) for own in (x, y))
    if _is_complement(x) != _is_complement(y):
        return -_relation(*(own.operands()[1] if _is_complement(own) else own for own in (x, y)))
    return _relation(x, y)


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
    coefficients: dict[tuple[int, ...], Any] = collections.defaultdict(float)
    for term, k in polynomial.items():
        choices = ([False] if factors[i].size is None else [False, True] for i in term)
        for is_distance in itertools.product(*choices):
            bases = (factors[i].base for i, own in zip(term, is_distance, strict=True) if not own)
            coefficients[tuple(itertools.compress(term, is_distance))] += k * math.prod(bases)
    zeros = lax.full_like(like, 0)
    terms, sizes = [NOTHING.plus(coefficients.pop((), 0.0) + zeros)], [zeros]
    for term, k in coefficients.items():
        own = [factors[i] for i in term]
        terms.append(Offset(0.0, math.prod(x.sign for x in own), sum(x.log for x in own)))
        sizes.append(k * math.prod(x.size for x in own) + zeros)
    return of_multiples(stacked(*terms), jnp.stack(sizes))
