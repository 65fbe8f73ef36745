"""Proves that a smooth function of one number is monotone, by bounding its slope.

The real line is cut into cells, which lie along the first axis of every array here, and interval
arithmetic bounds the value and the slope on each. Constant coefficients are checked on a fine grid,
in NumPy, with one interval for all of an array's elements. Traced coefficients are checked when the
program runs, element by element, with one cell on either side of zero.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...execution.matrices import precise
from ...facts.bounds import hull, may_be_singular
from ...facts.constants import exponent_of
from ...facts.intervals import CURVES, Curve, Interval, array_module, power
from ...graph.graph import Op, Var
from ...graph.masks import NONE
from ...graph.rule import rule_of
from ...rules.movement import Identity
from ..span import Span


class Enclosure(NamedTuple):
    """Bounds on a value and its slope. `void` is positive in cells where it is not defined."""

    value: Interval
    slope: Interval
    void: Any

    def __neg__(self) -> "Enclosure":
        return Enclosure(-self.value, -self.slope, self.void)

    def __add__(self, other: "Enclosure") -> "Enclosure":  # type: ignore[override]
        return Enclosure(*map(operator.add, self, other))

    def __mul__(self, other: "Enclosure") -> "Enclosure":  # type: ignore[override]
        slope = self.slope * other.value + self.value * other.slope
        return Enclosure(self.value * other.value, slope, self.void + other.void)

    def chained(self, value: Interval, slope: Interval) -> "Enclosure":
        """The chain rule, for an outer function with these bounds."""
        return Enclosure(value, slope * self.slope, self.void)

    def through(self, curve: Curve) -> "Enclosure":
        (low, high), (start, end) = self.value, curve[2:]
        void = (high <= start) & (low < start) | (low >= end) & (high > end)
        inner = self._replace(void=self.void + void)
        return inner.chained(*(self.value.through(f, start, end) for f in curve[:2]))

    def reciprocal(self) -> "Enclosure":
        """Even if a function rises on both sides of a pole, it is not monotone."""
        value = self.value.reciprocal()
        return self.chained(value, (value * -value).unless(self.changes_sign()))

    def raised(self, n: float) -> "Enclosure":
        result = self.through(power(abs(n)))
        return result.reciprocal() if n < 0 else result

    def sine(self, phase: float) -> "Enclosure":
        return self.chained(self.value.sine(phase), self.value.sine(phase + np.pi / 2))

    def changes_sign(self) -> Any:
        return ~_keeps_sign(self.value, array_module(*self.value).atleast_1d(self.void))


class UnprovableError(Exception):
    """No rule bounds the slope of the operation that is its argument."""


def proved_range(span: Span) -> Interval | None:
    """Where the span is defined, if it is monotone there for any coefficients within bounds."""
    edges = _grid(*hull(span.x), float(jnp.finfo(jnp.promote_types(span.x.dtype, np.float32)).max))
    with np.errstate(all="ignore"):
        result = _Enclosing(span, np).run(edges, hull)
    (defined,) = np.nonzero(np.broadcast_to(result.void, len(edges) - 1) == 0)
    if not (_is_monotone(result) and defined.size and (np.diff(defined) == 1).all()):
        return None
    return Interval(edges[defined[0]], edges[defined[-1] + 1])


def may_certify(span: Span) -> bool:
    """Whether the check at run time can pass at all, as tried on a few ordinary coefficients."""

    def passes(trial: float) -> bool:
        known = lambda var: Interval.around([np.clip(trial, *hull(var))])  # noqa: E731
        return bool(_is_monotone(_Enclosing(span, np).run(_halves(*hull(span.x)), known)))

    with np.errstate(all="ignore"):
        return any(map(passes, (0.5, 0.01, -0.01, 100.0)))


def certificate(span: Span, values: Sequence[Any]) -> Any:
    """For each element of `y`, whether these coefficients make the span monotone."""
    known = dict(zip(span.reads, values, strict=True))

    def point(var: Var) -> Interval:
        value = jnp.broadcast_to(precise(known.get(var, 0.5)), var.shape)[None]
        return Interval(value, value)

    return _is_monotone(_Enclosing(span, jnp).run(_halves(*hull(span.x)), point))


def _keeps_sign(a: Interval, void: Any) -> Any:
    return ((void > 0) | (a.low >= 0)).all(0) | ((void > 0) | (a.high <= 0)).all(0)


def _is_monotone(e: Enclosure) -> Any:
    """A smooth function that never falls is constant or strictly rises."""
    moves = (e.void == 0) & ((e.slope.low != 0) | (e.slope.high != 0))
    return _keeps_sign(e.slope, e.void) & moves.any(0)


def _halves(low: float, high: float) -> np.ndarray:
    return np.unique(np.clip([-np.inf, 0, np.inf], low, high))


def _grid(low: float, high: float, largest: float) -> np.ndarray:
    sizes = np.concatenate([np.geomspace(1e-4, 128, 1024), np.geomspace(128, largest / 2, 256)])
    even = np.linspace(low, high, 256) if np.isfinite(high - low) else np.zeros(0)
    return np.unique(np.clip([*-sizes, *sizes, *even, 0, -np.inf, np.inf], low, high))


def source(op: Op) -> Interval | None:
    """Where an operation is defined in its first operand, unless bounds keep that inside."""
    curve = CURVES.get("sqrt" if op.name == "pow" else op.name)
    if curve is None or not may_be_singular(op) or curve.start == -np.inf:
        return None
    return Interval(curve.start, curve.end)


class _Enclosing:
    """Evaluates a span on enclosures, in NumPy or in JAX."""

    def __init__(self, span: Span, xp: Any) -> None:
        self._span, self._xp = span, xp

    def run(self, edges: np.ndarray, known: Callable[[Var], Interval]) -> Enclosure:
        span, xp = self._span, self._xp
        cells: list[Any] = [edges[:-1], edges[1:]] if len(edges) > 1 else [edges, edges]
        if xp is jnp:
            dtype, rank = jnp.promote_types(span.x.dtype, np.float32), len(span.x.shape)
            cells = [jnp.asarray(end, dtype).reshape(-1, *[1] * rank) for end in cells]
        self._zero = zero = xp.zeros_like(cells[0])
        made = {span.x: Enclosure(Interval(*cells), Interval(zero + 1, zero + 1), zero)}
        for op in span.ops:
            if any(var in made and var in span.reads for var in op.ins) and not span.is_aligned:
                raise UnprovableError(op)  # It mixes known elements with unknown ones.
            operands = [made.get(v) or Enclosure(known(v), Interval(0.0, 0.0), 0.0) for v in op.ins]
            made.update(zip(op.outs, self._apply(op, operands), strict=False))
        return made[span.y]

    def _apply(self, op: Op, operands: list[Enclosure]) -> list[Enclosure]:
        rule, unknown = rule_of(op), [self._span.unknown.get(var, NONE) for var in op.ins]
        if isinstance(rule, Identity) and rule.is_movement(op, unknown):
            return operands
        if op.name in ("reduce_sum", "dot_general") or rule.is_movement(op, unknown):
            linear = self._linear_on_hulls if self._xp is np else self._linear_on_elements
            if op.name == "dot_general" and all(unknown):
                raise UnprovableError(op)
            return linear(op, operands)
        if self._xp is jnp:
            rank = len(op.out.shape) + 1
            operands = jax.tree.map(lambda a: _with_rank(a, rank), operands)
        return [_elementwise(op, *operands)]

    def _linear_on_hulls(self, op: Op, operands: list[Enclosure]) -> list[Enclosure]:
        if op.name == "reduce_sum":
            return [jax.tree.map(lambda a: a * (op.ins[0].size // op.out.size), operands[0])]
        if op.name == "dot_general":
            count = math.prod(op.ins[0].shape[a] for a in op.params["dimension_numbers"][0][0])
            return [jax.tree.map(lambda a: a * count, operands[0] * operands[1])]
        data = [e for e, var in zip(operands, op.ins, strict=True) if var.dtype == op.out.dtype]
        value, slope = (Interval.around([end for e in data for end in e[i]]) for i in (0, 1))
        if len(data) > 1 and any(np.any(e.void) for e in data):
            raise UnprovableError(op)  # Its elements may be defined in different places.
        return [Enclosure(value, slope, data[0].void)] * len(op.outs)

    def _linear_on_elements(self, op: Op, operands: list[Enclosure]) -> list[Enclosure]:
        def apply(*args: Any) -> Sequence[Any]:
            pairs = zip(args, op.ins, strict=True)
            full = [
                jnp.broadcast_to(
                    _with_rank(a, len(v.shape) + 1), (len(self._zero), *v.shape)
                ).astype(v.dtype)
                for a, v in pairs
            ]
            return jax.vmap(lambda *args: self._span.apply(op, args))(*full)

        if op.name == "dot_general":
            return [self._weighted(op, operands, lambda *args: apply(*args)[0])]
        is_data = [var.dtype == op.out.dtype for var in op.ins]
        fields = zip(*map(jax.tree.leaves, operands), strict=True)
        moved = [
            apply(
                *(a if d else e.value.low for a, d, e in zip(own, is_data, operands, strict=True))
            )
            for own in fields
        ]
        return [
            Enclosure(Interval.of(a, b), Interval.of(c, d), e)
            for a, b, c, d, e in zip(*moved, strict=True)
        ]

    def _weighted(self, op: Op, operands: list[Enclosure], dot: Any) -> Enclosure:
        i = int(op.ins[0] not in self._span.unknown)
        a, weights = operands[i], operands[1 - i].value.low

        def times(x: Any, w: Any) -> Any:
            return dot(w, x) if i else dot(x, w)

        def bound(low: Any, high: Any) -> Interval:
            up, down = jnp.maximum(weights, 0), jnp.minimum(weights, 0)
            return Interval.of(
                times(low, up) + times(high, down), times(high, up) + times(low, down)
            )

        return Enclosure(bound(*a.value), bound(*a.slope), times(a.void, jnp.ones_like(weights)))


def _elementwise(op: Op, a: Enclosure, b: Any = None, *_: Any) -> Enclosure:
    match op.name:
        case "add" | "add_any":
            return a + b
        case "sub":
            return a + -b
        case "neg":
            return -a
        case "mul":
            return a * b
        case "div":
            return a * b.reciprocal()
        case "integer_pow" | "pow" if (exponent := exponent_of(op)) is not None:
            return a.raised(exponent)
        case "pow" if hull(op.ins[0]).low >= 0:
            return (b * a.through(CURVES["log"])).through(CURVES["exp"])
        case "logaddexp":
            lead, share = a.value + -b.value, CURVES["logistic"].value
            slope = lead.through(share) * a.slope + (-lead).through(share) * b.slope
            return Enclosure(a.value.logaddexp(b.value), slope, a.void + b.void)
        case "sin" | "cos":
            return a.sine(0 if op.name == "sin" else np.pi / 2)
        case "tan":
            cosine = a.sine(np.pi / 2)
            secant = cosine.value.reciprocal()
            slope = (secant * secant).unless(cosine.changes_sign())
            return a.chained(a.value.sine(0) * secant, slope)
        case name if name in CURVES:
            return a.through(CURVES[name])
    raise UnprovableError(op)


def _with_rank(array: Any, rank: int) -> Any:
    """Adds axes after that of the cells."""
    array = jnp.atleast_1d(array)
    return jnp.expand_dims(array, range(1, 1 + rank - array.ndim))
