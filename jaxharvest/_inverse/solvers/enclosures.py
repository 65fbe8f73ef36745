"""Proves that a smooth function is monotone, by interval arithmetic on its values and slopes.

The line is cut into cells, which lie along the first axis of every array here. Constants are
checked on a fine grid, in NumPy, with one interval for all of an array's elements. Traced
coefficients are checked when the program runs, element by element, on either side of zero.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..execution.matrices import precise
from ..facts.constants import fixed
from ..facts.intervals import bounds, may_be_singular
from ..graph.graph import Op, Var
from ..graph.masks import NONE
from ..graph.rule import rule_of
from ..rules.movement import Identity
from .span import Span

# A lower and an upper bound.
Range = tuple[Any, Any]


class Enclosure(NamedTuple):
    """Bounds on a value and its slope. `void` is positive in cells where it is not defined."""

    value: Range
    slope: Range
    void: Any


class UnprovableError(Exception):
    """No rule bounds the slope of an operation."""


def hull(var: Var) -> Range:
    low, high, _ = bounds(var)
    return low.min(), high.max()


def proved_range(span: Span) -> Range | None:
    """Where the span is defined, if it is monotone there for any coefficients within bounds."""
    edges = _grid(*hull(span.x), float(jnp.finfo(jnp.promote_types(span.x.dtype, np.float32)).max))
    with np.errstate(all="ignore"):
        result = _Arithmetic(span, np).run(edges, hull)
    (defined,) = np.nonzero(np.broadcast_to(result.void, len(edges) - 1) == 0)
    if not (_is_monotone(result) and defined.size and (np.diff(defined) == 1).all()):
        return None
    return edges[defined[0]], edges[defined[-1] + 1]


def may_certify(span: Span) -> bool:
    """Whether the check at run time can pass at all, as tried on a few ordinary coefficients."""

    def passes(trial: float) -> bool:
        known = lambda var: (np.clip(trial, *hull(var)),) * 2  # noqa: E731
        return bool(_is_monotone(_Arithmetic(span, np).run(_halves(*hull(span.x)), known)))

    with np.errstate(all="ignore"):
        return any(map(passes, (0.5, 0.01, -0.01, 100.0)))


def certificate(span: Span, values: Sequence[Any]) -> Any:
    """For each element of `y`, whether these coefficients make the span monotone."""
    known = dict(zip(span.reads, values, strict=True))

    def point(var: Var) -> Range:
        return (jnp.broadcast_to(precise(known.get(var, 0.5)), var.shape)[None],) * 2

    return _is_monotone(_Arithmetic(span, jnp).run(_halves(*hull(span.x)), point))


def _keeps_sign(a: Range, void: Any) -> Any:
    return ((void > 0) | (a[0] >= 0)).all(0) | ((void > 0) | (a[1] <= 0)).all(0)


def _is_monotone(e: Enclosure) -> Any:
    """A smooth function that never falls is constant or strictly rises."""
    moves = (e.void == 0) & ((e.slope[0] != 0) | (e.slope[1] != 0))
    return _keeps_sign(e.slope, e.void) & moves.any(0)


def _halves(low: float, high: float) -> np.ndarray:
    return np.unique(np.clip([-np.inf, 0, np.inf], low, high))


def _grid(low: float, high: float, largest: float) -> np.ndarray:
    sizes = np.concatenate([np.geomspace(1e-4, 128, 1024), np.geomspace(128, largest / 2, 256)])
    even = np.linspace(low, high, 256) if np.isfinite(high - low) else np.zeros(0)
    return np.unique(np.clip([*-sizes, *sizes, *even, 0, -np.inf, np.inf], low, high))


class _Curve(NamedTuple):
    """A function that, like its slope, is monotone on either side of 0. Each takes NumPy or JAX."""

    value: Callable[[Any, Any], Any]
    slope: Callable[[Any, Any], Any]
    start: float = -np.inf
    end: float = np.inf


def _erfc(xp: Any, x: Any) -> Any:
    return np.vectorize(math.erfc)(x) if xp is np else jax.lax.erfc(x)


def _logistic(xp: Any, x: Any) -> Any:
    return 1 / (1 + xp.exp(-x))


def _power(n: float) -> _Curve:
    return _Curve(lambda xp, x: x**n, lambda xp, x: n * x ** (n - 1), 0 if n % 1 else -np.inf)


_ERF = 2 / math.sqrt(math.pi)
_CURVES = {
    "exp": _Curve(lambda xp, x: xp.exp(x), lambda xp, x: xp.exp(x)),
    "exp2": _Curve(lambda xp, x: xp.exp2(x), lambda xp, x: math.log(2) * xp.exp2(x)),
    "expm1": _Curve(lambda xp, x: xp.expm1(x), lambda xp, x: xp.exp(x)),
    "log": _Curve(lambda xp, x: xp.log(x), lambda xp, x: 1 / abs(x), 0),
    "log2": _Curve(lambda xp, x: xp.log2(x), lambda xp, x: 1 / (math.log(2) * abs(x)), 0),
    "log1p": _Curve(lambda xp, x: xp.log1p(x), lambda xp, x: 1 / (1 + x), -1),
    "sqrt": _Curve(lambda xp, x: xp.sqrt(x), lambda xp, x: 0.5 / xp.sqrt(abs(x)), 0),
    "rsqrt": _Curve(lambda xp, x: abs(x) ** -0.5, lambda xp, x: -0.5 * abs(x) ** -1.5, 0),
    "cbrt": _Curve(lambda xp, x: xp.cbrt(x), lambda xp, x: xp.cbrt(x) ** -2 / 3),
    "square": _power(2),
    "tanh": _Curve(lambda xp, x: xp.tanh(x), lambda xp, x: xp.cosh(x) ** -2),
    "atanh": _Curve(lambda xp, x: xp.arctanh(x), lambda xp, x: 1 / (1 - x * x), -1, 1),
    "sinh": _Curve(lambda xp, x: xp.sinh(x), lambda xp, x: xp.cosh(x)),
    "cosh": _Curve(lambda xp, x: xp.cosh(x), lambda xp, x: xp.sinh(x)),
    "asinh": _Curve(lambda xp, x: xp.arcsinh(x), lambda xp, x: (1 + x * x) ** -0.5),
    "acosh": _Curve(lambda xp, x: xp.arccosh(x), lambda xp, x: (x * x - 1) ** -0.5, 1),
    "atan": _Curve(lambda xp, x: xp.arctan(x), lambda xp, x: 1 / (1 + x * x)),
    "asin": _Curve(lambda xp, x: xp.arcsin(x), lambda xp, x: (1 - x * x) ** -0.5, -1, 1),
    "acos": _Curve(lambda xp, x: xp.arccos(x), lambda xp, x: -((1 - x * x) ** -0.5), -1, 1),
    "logistic": _Curve(_logistic, lambda xp, x: xp.cosh(x / 2) ** -2 / 4),
    "erf": _Curve(lambda xp, x: 1 - _erfc(xp, x), lambda xp, x: _ERF * xp.exp(-x * x)),
    "erfc": _Curve(_erfc, lambda xp, x: -_ERF * xp.exp(-x * x)),
    "ndtr": _Curve(
        lambda xp, x: _erfc(xp, -x / 2**0.5) / 2, lambda xp, x: _ERF / 8**0.5 * xp.exp(-x * x / 2)
    ),
}


def source(op: Op) -> Range | None:
    """Where an operation is defined in its first operand, unless bounds keep that inside."""
    curve = _CURVES.get("sqrt" if op.name == "pow" else op.name)
    if curve is None or not may_be_singular(op) or curve.start == -np.inf:
        return None
    return curve.start, curve.end


class _Arithmetic:
    def __init__(self, span: Span, xp: Any) -> None:
        self._span, self._xp = span, xp

    def run(self, edges: np.ndarray, known: Callable[[Var], Range]) -> Enclosure:
        span, xp = self._span, self._xp
        cells: list[Any] = [edges[:-1], edges[1:]] if len(edges) > 1 else [edges, edges]
        if xp is jnp:
            dtype, rank = jnp.promote_types(span.x.dtype, np.float32), len(span.x.shape)
            cells = [jnp.asarray(end, dtype).reshape(-1, *[1] * rank) for end in cells]
        self._zero = zero = xp.zeros_like(cells[0])
        made = {span.x: Enclosure((cells[0], cells[1]), (zero + 1, zero + 1), zero)}
        for op in span.ops:
            if any(var in made and var in span.reads for var in op.ins) and not span.is_aligned:
                raise UnprovableError(op)  # It mixes known elements with unknown ones.
            operands = [made.get(v) or Enclosure(known(v), (0.0, 0.0), 0.0) for v in op.ins]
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
        return [self._elementwise(op, *operands)]

    def _elementwise(self, op: Op, a: Enclosure, b: Any = None, *_: Any) -> Enclosure:
        match op.name:
            case "add" | "add_any":
                return self._sum(a, b)
            case "sub":
                return self._sum(a, _negated(b))
            case "neg":
                return _negated(a)
            case "mul":
                return self._product(a, b)
            case "div":
                return self._product(a, self._reciprocal(b))
            case "integer_pow":
                return self._raised(a, op.params["y"])
            case "pow" if (k := fixed(op.ins[1])) is not None and k.size == 1:
                return self._raised(a, float(k.item()))
            case "pow" if (bounds(op.ins[0]).low >= 0).all():
                return self._through(
                    _CURVES["exp"], self._product(b, self._through(_CURVES["log"], a))
                )
            case "logaddexp":
                return self._logaddexp(a, b)
            case "sin" | "cos":
                return self._wave(a, 0 if op.name == "sin" else np.pi / 2)
            case "tan":
                inverse = self._reciprocal(self._wave(a, np.pi / 2))
                slope = self._times(inverse.value, inverse.value)
                slope = self._unless(self._has_pole(self._wave(a, np.pi / 2)), slope)
                return self._chain(self._times(self._wave(a, 0).value, inverse.value), slope, a)
            case name if name in _CURVES:
                return self._through(_CURVES[name], a)
        raise UnprovableError(op)

    # Ranges

    def _tidy(self, low: Any, high: Any) -> Range:
        xp = self._xp
        return xp.where(xp.isnan(low), -np.inf, low), xp.where(xp.isnan(high), np.inf, high)

    def _around(self, points: Sequence[Any]) -> Range:
        return self._tidy(
            *(functools.reduce(f, points) for f in (self._xp.minimum, self._xp.maximum))
        )

    def _plus(self, a: Range, b: Range) -> Range:
        return self._tidy(a[0] + b[0], a[1] + b[1])

    def _times(self, a: Range, b: Range) -> Range:
        # Infinite bounds are never reached, so 0 times one is 0.
        return self._around([self._xp.where((x == 0) | (y == 0), 0, x * y) for x in a for y in b])

    def _unless(self, unbounded: Any, a: Range) -> Range:
        return self._xp.where(unbounded, -np.inf, a[0]), self._xp.where(unbounded, np.inf, a[1])

    # Values with slopes

    def _sum(self, a: Enclosure, b: Enclosure) -> Enclosure:
        return Enclosure(
            self._plus(a.value, b.value), self._plus(a.slope, b.slope), a.void + b.void
        )

    def _product(self, a: Enclosure, b: Enclosure) -> Enclosure:
        slope = self._plus(self._times(a.slope, b.value), self._times(a.value, b.slope))
        return Enclosure(self._times(a.value, b.value), slope, a.void + b.void)

    def _chain(self, value: Range, slope: Range, inner: Enclosure) -> Enclosure:
        return Enclosure(value, self._times(slope, inner.slope), inner.void)

    def _through(self, curve: _Curve, a: Enclosure) -> Enclosure:
        xp, (low, high) = self._xp, a.value
        void = (high <= curve.start) & (low < curve.start) | (low >= curve.end) & (high > curve.end)
        points = [xp.clip(x, curve.start, curve.end) for x in (low, high, xp.clip(0, low, high))]
        value, slope = (self._around([f(xp, x) for x in points]) for f in curve[:2])
        return self._chain(value, slope, a._replace(void=a.void + void))

    def _has_pole(self, a: Enclosure) -> Any:
        """Even if a function rises on both sides of a pole, it is not monotone."""
        return ~_keeps_sign(a.value, self._xp.atleast_1d(a.void))

    def _reciprocal(self, a: Enclosure) -> Enclosure:
        xp, (low, high), pole = self._xp, a.value, self._has_pole(a)
        value = xp.where(high == 0, -np.inf, 1 / high), xp.where(low == 0, np.inf, 1 / low)
        value = self._unless((low < 0) & (high > 0), value)
        slope = self._times(value, (-value[1], -value[0]))
        return self._chain(value, self._unless(pole, slope), a)

    def _raised(self, a: Enclosure, n: float) -> Enclosure:
        result = self._through(_power(abs(n)), a)
        return self._reciprocal(result) if n < 0 else result

    def _logaddexp(self, a: Enclosure, b: Enclosure) -> Enclosure:
        xp, (low, high) = self._xp, self._plus(a.value, _negated(b).value)
        shares = [(_logistic(xp, x), _logistic(xp, y)) for x, y in ((low, high), (-high, -low))]
        slope = self._plus(self._times(shares[0], a.slope), self._times(shares[1], b.slope))
        value = xp.logaddexp(a.value[0], b.value[0]), xp.logaddexp(a.value[1], b.value[1])
        return Enclosure(self._tidy(*value), slope, a.void + b.void)

    def _wave(self, a: Enclosure, phase: float) -> Enclosure:
        return self._chain(self._sine(a.value, phase), self._sine(a.value, phase + np.pi / 2), a)

    def _sine(self, a: Range, phase: float) -> Range:
        xp, low, high = self._xp, a[0] + phase, a[1] + phase

        def reaches(turn: float) -> Any:
            first, last = ((end / (2 * np.pi) - turn) for end in (low, high))
            return (xp.floor(last) >= first) | (xp.maximum(-low, high) > 1e4)

        ends = self._around([xp.sin(low), xp.sin(high)])
        return xp.where(reaches(0.75), -1, ends[0]), xp.where(reaches(0.25), 1, ends[1])

    # Movement and sums

    def _linear_on_hulls(self, op: Op, operands: list[Enclosure]) -> list[Enclosure]:
        if op.name == "reduce_sum":
            return [jax.tree.map(lambda a: a * (op.ins[0].size // op.out.size), operands[0])]
        if op.name == "dot_general":
            count = math.prod(op.ins[0].shape[a] for a in op.params["dimension_numbers"][0][0])
            return [jax.tree.map(lambda a: a * count, self._product(*operands))]
        data = [e for e, var in zip(operands, op.ins, strict=True) if var.dtype == op.out.dtype]
        value, slope = (self._around([end for e in data for end in e[i]]) for i in (0, 1))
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
            apply(*(a if d else e.value[0] for a, d, e in zip(own, is_data, operands, strict=True)))
            for own in fields
        ]
        return [
            Enclosure(self._tidy(a, b), self._tidy(c, d), e)
            for a, b, c, d, e in zip(*moved, strict=True)
        ]

    def _weighted(self, op: Op, operands: list[Enclosure], dot: Any) -> Enclosure:
        i = int(op.ins[0] not in self._span.unknown)
        a, weights = operands[i], operands[1 - i].value[0]

        def times(x: Any, w: Any) -> Any:
            return dot(w, x) if i else dot(x, w)

        def bound(low: Any, high: Any) -> Range:
            up, down = jnp.maximum(weights, 0), jnp.minimum(weights, 0)
            return self._tidy(
                times(low, up) + times(high, down), times(high, up) + times(low, down)
            )

        return Enclosure(bound(*a.value), bound(*a.slope), times(a.void, jnp.ones_like(weights)))


def _negated(a: Enclosure) -> Enclosure:
    return Enclosure((-a.value[1], -a.value[0]), (-a.slope[1], -a.slope[0]), a.void)


def _with_rank(array: Any, rank: int) -> Any:
    """Adds axes after that of the cells."""
    array = jnp.atleast_1d(array)
    return jnp.expand_dims(array, range(1, 1 + rank - array.ndim))
