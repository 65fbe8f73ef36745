"""Inverts a function of one number whose pieces are ratios of quadratics, by their closed form.

A loop walks along the line from piece to piece (`stretches.py`). It checks that all of
them rise, or all fall, and that each starts where the last one ended, which knots that are out of
order do not. On the way it notes the piece that takes the value `y`. The loop has no derivative:
only that one piece is differentiated.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .... import _jax
from ...._program import unrolled
from ...execution.matrices import precise
from ...execution.rounding import as_solution, exact, is_tracking, snapped
from ...execution.run import Binding, Run, conform, outside_range, place, several_preimages
from ...facts.constants import constant, evaluating
from ...facts.precision import epsilon
from ...graph.graph import Op, Var, is_float
from ...graph.rule import OR_CUSTOM, Obstacle, State, Step
from ...planner.dependence import follow, numbered, owners
from ...rules.elementwise import is_lossy
from ...rules.scalars import UNARY, log_abs
from ..scalar.cases import ASSUME
from ..scalar.monotone import may_be_flat
from ..scalar.pointwise import Pairing, Pointwise
from ..span import Span, graph_of, inputs_of, shortest_spans
from .entries import repeated
from .ratios import NotRationalError, Ratio, horner, padded, signs, times
from .stretches import DECISIONS, LocalFormula, Relayout, between, stretch

# The walk gives up after so many pieces. With `assume="monotone"`, a longer table is searched.
_MAX_PIECES, _LONG = 2**16, 64
# A bisection of more steps than this is not written out.
_MAX_HALVINGS = 32
# Pieces meet if they miss by less than this share of their values, as after `width + 1e-6`.
_MEETS = 1e-3
_UP, _DOWN, _BOTH = 1, 2, 3
_COPIES = ("broadcast_in_dim", "convert_element_type", "identity", "reshape", "squeeze")
_READS = ("slice", "dynamic_slice", "gather")


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    for root, span in shortest_spans((op for op in stuck if not is_lossy(op)), state):
        assumed = "monotone" in root.setting.assume
        if not may_be_spline(span) or (assumed and (span.is_aligned or _is_long(span))):
            continue
        # With traced flags, `piecewise.py` gets a second try. It also takes flat and folded pieces.
        if root.setting.by_case and root.setting.predicates and span.is_elementwise:
            continue
        if span.rounds or not (pairing := Pairing.of(span)):
            continue
        try:
            spline = Spline(pairing, assumed)
        except NotRationalError:
            continue
        if assumed and spline.may_fail:
            continue
        if spline.may_be_monotone():
            yield spline.step()
        elif not (assumed or span.is_aligned):  # For that, `piecewise.py` has said why not.
            yield _not_monotone(span)


def _not_monotone(span: Span) -> Obstacle:
    if span.x.producer and span.x.producer.name == "remainder":
        reason = "it ends a periodic function, which is not monotone over its period"
        remedy = "Leave out the period, and pass a `domain` on which it is monotone" + OR_CUSTOM
    else:
        reason = "it ends a function whose pieces do not join up into a finite, monotone one"
        remedy = f"Put its knots in order, or pass a `domain` that they span. {ASSUME}"
    return Obstacle(span.last, False, reason, remedy)


def is_bounded(span: Span) -> bool:
    columns = span.columns.possibly.bits(span.x.shape)
    return all((np.isfinite(end) | ~columns).all() for end in span.limits())


def _is_bisection(op: Op) -> bool:
    short = op.name == "scan" and op.params["length"] <= _MAX_HALVINGS
    return short and not any(map(is_float, op.outs))


def may_be_spline(span: Span) -> bool:
    """A quick test, which spares most spans a second trace."""
    moving = {span.x}
    for op in span.ops:
        if op.name == "custom_inverse" or (op.name == "scan" and not _is_bisection(op)):
            return False
        if not moving.isdisjoint(op.ins) and op.name not in ("floor", "ceil", "sign"):
            if op.name in UNARY and op.name != "neg":
                return False
            moving.update(filter(is_float, op.outs))
    return len(span.ops) > 1 and any(
        op.name in DECISIONS or not is_float(op.out) for op in span.ops
    )


def _may_end_flat(span: Span) -> bool:
    """Whether it clips within its bins, and has neither tails nor bounds that keep it inside."""
    clips = any(op.name in ("max", "min", "clamp") and is_float(op.out) for op in span.ops)
    return clips and span.last.name != "select_n" and not is_bounded(span)


def _has_own_ends(span: Span) -> bool:
    """Whether its last `where`s give a value that is not from a table, as `interp(left=)` does."""
    op: Op | None = span.last
    while op and op.name == "select_n":
        for var in (own for own in op.ins[1:] if own not in span.unknown):
            while var.producer and var.producer.name in _COPIES:
                var = var.producer.ins[0]
            if not (var.producer and var.producer.name in _READS):
                return True
        op = next((var.producer for var in op.ins[1:] if var in span.unknown), None)
    return False


def _is_long(span: Span) -> bool:
    gathers = (op for op in span.ops if op.name == "gather")
    return any(
        op.ins[0].shape[axis] > _LONG
        for op in gathers
        for axis in op.params["dimension_numbers"].start_index_map
    )


class Walk(NamedTuple):
    """What the pieces before `start` have shown, for each element.

    Attributes:
        last, slack: The value at the end of the last piece, and how far rounding may have moved it.
        seen: Which of `_UP` and `_DOWN` the function has gone.
        size: The largest value at a join.
        flaw: How far `y` lies inside a jump, or how badly two pieces have failed to meet.
        level: The value of the flat piece that is nearest to `y`, if it may have one.
        jumps: Which ways it jumps from a flat end or to one, if it may.
        low, high: The ends of the sloped piece that is sought.
    """

    start: Any
    last: Any
    slack: Any
    seen: Any
    size: Any
    flaw: Any
    level: Any
    jumps: Any
    low: Any
    high: Any


class Spline(Pointwise):
    """If it is `assumed` to be monotone, its pieces need not meet."""

    def __init__(self, pairing: Pairing, assumed: bool) -> None:
        super().__init__(pairing)
        span, self._assumed = self.span, assumed

        def written_out(op: Op, args: list[Any]) -> Sequence[Any] | None:
            return unrolled(op.params, *args) if op.name == "scan" else None

        inputs = inputs_of(span)
        self._graph = graph_of(
            lambda x, *values: [self.f(x, values, written_out)], inputs, span.last
        )
        x = inputs[0]
        marks = [follow(self._graph.ops, {x: own}) for own in numbered(x, span.columns)]

        @functools.cache
        def layout(var: Var) -> Relayout:
            up, down = (own.get(var, np.zeros((), int)) for own in marks)
            if (owner := owners(up, down, x, var)) is None:
                raise NotRationalError
            return Relayout(owner, var.shape, x)

        def trial(x: Any, *values: Any) -> list[Any]:
            self.may_fail = self._stretch(values, x, x).may_fail
            return []

        self._layout, self._may_be_flat = layout, may_be_flat(span) or _may_end_flat(span)
        self._may_jump = self._may_be_flat and not assumed and _has_own_ends(span)
        with span.last.retracing():
            _jax.trace(trial, [var.aval for var in inputs])
        self._eps = epsilon(x.dtype)
        # The tables are as coarse as the least precise type that went into them.
        sources = [own for var in span.reads for own in (var, *_cast_from(var))]
        tables = (var for var in sources if is_float(var) and var.size > 1)
        coarse = max(epsilon(var.dtype) for var in (span.x, *tables))
        self._rounding = max(32 * self._eps, min(32 * coarse, 4 * coarse + 4e-6))

    def step(self) -> Step:
        if self._may_be_flat:
            self.span.last.setting.flats[self.span.last] = None
        return dataclasses.replace(super().step(), keeps_order=self._keeps_order)

    def _keeps_order(self, runs: Sequence[Run]) -> Any:
        """Only the jump at a flat end may go against the pieces of a valid spline."""
        if not self._may_jump:
            return True
        x, values = lax.stop_gradient(
            (precise(runs[0].read(self.span.x)), self.span.values(runs[0]))
        )
        w = self._walk(place(x, self.span.x), values)
        return runs[0].where(self.span.columns, w.seen | w.jumps != _BOTH, True).all()

    def may_be_monotone(self) -> bool:
        """False if all coefficients are constants, and fail the check."""
        span, values = self.span, [constant(var) for var in self.span.reads]
        if any(value is None for value in values) or span.last.setting.devices:
            return True
        if not all(var.aval.sharding.mesh.empty for var in (span.x, *span.reads)):
            return True
        with evaluating():
            y = jnp.full(span.x.shape, -np.inf, self._graph.inputs[0].dtype)
            walk = self._walk(y, values)
            ok = self._is_monotone(walk) & (walk.low < walk.high) & self._fits(walk, values)
            return bool(np.all(span.within(span.columns, values, ok, True)))

    def _stretch(
        self, values: Sequence[Any], start: Any, centre: Any, outcomes: Any = None
    ) -> LocalFormula:
        values = [conform(x, var) for x, var in zip(values, self._graph.inputs[1:], strict=True)]
        return stretch(self._graph, self._layout, values, start, centre, outcomes)

    # The walk

    def _walk(self, y: Any, values: Sequence[Any], x: Any = None) -> Walk:
        """Seeks the piece that holds `x` if that is given, and else the one that takes `y`."""
        span, axes = self.span, _jax.varying_axes((y, *values))

        def full(value: Any, dtype: Any = y.dtype) -> Any:
            return _jax.vary(jnp.zeros_like(y, dtype) + jnp.asarray(value, dtype), axes)

        def typed(w: Walk) -> Walk:
            ways = jax.tree.map(lambda x: full(x, np.int32), dict(seen=w.seen, jumps=w.jumps))
            return jax.tree.map(full, w._replace(seen=None, jumps=None))._replace(**ways)

        low, high = map(full, span.limits())

        def step(w: Walk, sought: Any) -> tuple[Walk, Any]:
            w = typed(self._advance(w, high, values, *sought))
            return w, w.start < high

        start = span.within(span.columns, values, low, high)
        level = np.inf if self._assumed or self._may_be_flat else None
        jumps = 0 if self._may_jump else None
        first = typed(Walk(start, np.inf, 0, 0, 0, 0, level, jumps, np.inf, np.inf))
        walk = repeated(step, first, (y, x), _MAX_PIECES)
        return walk._replace(seen=jnp.where(walk.start < high, _BOTH, walk.seen))

    def _advance(self, w: Walk, limit: Any, values: Sequence[Any], y: Any, x: Any) -> Walk:
        centre = jnp.where(w.start > -np.inf, w.start, jnp.minimum(limit, 0))
        own = self._stretch(values, w.start, centre)
        f, end = _shared(own.formula, jnp.minimum(own.end, limit))
        last = f(jnp.where(end < np.inf, end - centre, 0))
        first = jnp.where(w.start > -np.inf, f(0), last)
        seen = self._directions(f, w.start - centre, end - centre)
        seen = jnp.where(jnp.isfinite(first + last), seen, _BOTH)
        first, last, seen = _shared(first, last, seen)

        # Where the function is NaN there is no piece, and rounding may leave a flat sliver of one.
        is_wide = end - w.start >= self._rounding * abs(centre)
        counts = (w.start < limit) & ~jnp.isnan(f.base + f.top[0]) & (is_wide | (seen > 0))
        is_flat = counts & (seen == 0)
        # A flat piece passes only where `execute.py` will tell its value from those nearby.
        fails = (w.start < limit) & ~(end > w.start) | (is_flat & (w.level is None))
        reached = jnp.where(seen == _UP, y >= first, y <= first) if x is None else x >= w.start
        counts, takes = _shared(counts, counts & ~is_flat & (reached | (w.low == np.inf)))

        flaw = jnp.minimum(y - jnp.minimum(first, w.last), jnp.maximum(first, w.last) - y)
        (slack,) = _shared(8 * self._eps * abs(centre * _slope(f, 0)))
        flaw -= slack + w.slack
        gap, size, jumps = abs(first - w.last), abs(last), w.jumps
        if jumps is not None:
            # A flat end has no value but its `level`, so it need not meet the rest.
            is_outer = (w.seen == 0) | (is_flat & (end >= limit))
            size = jnp.where(is_flat, 0, jnp.maximum(size, abs(first)))
            blur = max(self._rounding, _MEETS) * jnp.maximum(w.size, size) + slack + w.slack
            leaps = counts & is_outer & (w.last < np.inf) & (gap > blur)
            jumps |= jnp.where(leaps, jnp.where(first > w.last, _UP, _DOWN), 0)
            flaw, gap = (jnp.where(is_outer, 0, own) for own in (flaw, gap))
        if not self._assumed:
            if own.has_lone_points:
                at = self.f(centre, values)
                gap = jnp.fmax(gap, jnp.minimum(abs(at - first), abs(at - w.last)))
            flaw = jnp.maximum(flaw, (gap - slack - w.slack) * min(self._rounding / _MEETS, 1))
        level = w.level
        if level is not None:
            level = jnp.where(is_flat & (abs(y - first) < abs(y - level)), first, level)
        return Walk(
            jnp.where(end > w.start, end, np.inf),
            jnp.where(counts, last, w.last),
            jnp.where(counts, slack, w.slack),
            w.seen | jnp.where(fails, _BOTH, jnp.where(counts, seen, 0)),
            jnp.where(counts, jnp.maximum(w.size, size), w.size),
            jnp.where(counts & (w.last < np.inf), jnp.maximum(w.flaw, flaw), w.flaw),
            level,
            jumps,
            jnp.where(takes, w.start, w.low),
            jnp.where(takes, end, w.high),
        )

    def _directions(self, f: Ratio, low: Any, high: Any) -> Any:
        """Which ways a piece goes between two offsets. At a pole it goes both."""
        largest = float(jnp.finfo(low.dtype).max)
        ends = jnp.maximum(low, -largest), jnp.minimum(high, largest)
        slope, sizes = f.slope()
        up, down = signs(slope, tuple(times(4 * self._eps, size) for size in sizes), *ends)
        seen = jnp.where(up, _UP, 0) | jnp.where(down, _DOWN, 0)
        if f.is_polynomial:
            return seen
        return jnp.where(jnp.logical_and(*signs(f.bottom, (), *ends)), _BOTH, seen)

    def _is_monotone(self, w: Walk) -> Any:
        return (w.seen != _BOTH) & (w.flaw <= self._rounding * w.size)

    def _fits(self, w: Walk, values: Sequence[Any]) -> Any:
        """Whether what follows the pieces keeps their values apart."""
        return True

    def _walked(self, run: Run, y: Any, values: Sequence[Any], x: Any = None) -> tuple[Walk, Any]:
        """Walks, and requires that no two inputs give `y`."""
        w, last = self._walk(*lax.stop_gradient((y, values, x))), self.span.last
        failure = (
            f"The pieces before {last} do not join up into a strictly monotone function. Put the "
            "knots in order, or pass a `domain` that they span."
        )
        self.require(run, ok := self._is_monotone(w), failure)
        if w.level is not None:
            if run.mode.doubts:
                self.require(run, w.level == np.inf, f"A flat piece at {last} makes a point mass.")
            alone = abs(y - w.level) > 2 * self._eps * abs(y)
            self.require(run, alone, several_preimages(last))
        if run.mode.tracks and self._may_be_flat:
            is_flat = w.level < np.inf
            clear = snapped(y - exact(jnp.where(is_flat, w.level, 0))) != 0
            self.require(run, clear | ~is_flat, "", on_errors=True)
        return w, ok & (w.low < w.high)

    # The piece

    def _piece(self, w: Walk, ok: Any, values: Sequence[Any]) -> tuple[LocalFormula, Any, Any, Any]:
        """The piece that the walk has found, its centre, and its ends."""
        start = self.span.start(w.low.dtype)
        low, high = (exact(jnp.where(ok, end, start)) for end in (w.low, w.high))
        centre = jnp.where(low > -np.inf, low, jnp.where(high < np.inf, high, 0))
        return (
            self._stretch(lax.stop_gradient(values), between(low, high), centre),
            centre,
            low,
            high,
        )

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        y = place(self.pairing.to_x(y), self.span.x)
        x, piece, found, reach = self._located(run, y, values)
        f = self._stretch(values, x, x, piece.outcomes).formula
        if is_tracking():
            return Binding(as_solution(x, lambda _: (y - f(0)) / _slope(f, 0)))
        u = _offset(f, y, found, reach)
        terms = self.pairing.to_x(run.terms(self.span.y)) if run.mode.per_element else None
        return Binding(x + u, self.record(run, lambda: _log_slope(run, f, u, found), terms))

    def _located(
        self, run: Run, y: Any, values: Sequence[Any]
    ) -> tuple[Any, LocalFormula, Any, Any]:
        """The bare preimage, its piece, whether it exists, and how far rounding may move it."""
        w, ok = self._walked(run, y, values)
        piece, centre, low, high = self._piece(w, ok, values)
        (f,), target = _shared(piece.formula), lax.stop_gradient(y)
        sign = jnp.where(w.seen == _UP, 1, -1).astype(y.dtype)
        x = centre + f.solved(target, sign * jnp.sign(f.bottom[0]))
        excess = []
        for end, side in ((low, -1), (high, 1)):
            u = jnp.where(jnp.isfinite(end), end - centre, 0)
            beyond = jnp.where(jnp.isfinite(end), side * sign * (target - f(u)), -np.inf)
            x = jnp.where(beyond >= 0, end, x)
            excess.append(beyond - 8 * self._eps * (abs(centre) + abs(u)) * abs(_slope(f, u)))
        x = jnp.clip(x, low, high)
        rounding = self._rounding * jnp.maximum(w.size, abs(target))
        # Towards an infinite end, a piece may level off before it takes the value.
        arrives = jnp.isfinite(high - low) | (
            abs(f(x - centre) - target) <= rounding + 8 * self._eps * abs(x * _slope(f, x - centre))
        )
        found = ok & jnp.isfinite(x) & arrives & (jnp.maximum(*excess) <= rounding)
        self.require(run, found, outside_range(self.span.last))
        x = exact(jnp.where(found, x, between(low, high)))
        reach = jnp.minimum(16 * self._eps * abs(centre), jnp.minimum(x - low, high - x))
        x, found, reach = _shared(x, run.where(self.span.columns, found, False), reach)
        return x, piece, found, reach

    def log_slope(self, run: Run, x: Any, values: Sequence[Any]) -> Any:
        w, ok = self._walked(run, self.f(*lax.stop_gradient((x, values))), values, x)
        piece, _, low, high = self._piece(w, ok, values)
        blur = self._rounding * abs(x)
        is_sloped = (x >= low - blur) & (x <= high + blur)
        self.require(run, is_sloped, several_preimages(self.span.last))
        f = self._stretch(values, x, x, piece.outcomes).formula
        return _log_slope(run, f, 0, run.where(self.span.columns, ok & is_sloped, False))


def _offset(f: Ratio, y: Any, found: Any, reach: Any) -> Any:
    """The closed form of a piece that is centred on its solution, for its derivatives.

    It also takes back, within `reach`, the rounding that came of solving from the piece's end.
    """
    c, b, a = (p + (f.base - y) * q for p, q in zip(padded(f.top), padded(f.bottom), strict=True))
    usable = found & (b != 0)
    b = jnp.where(usable, b, 1)
    change, bend = jnp.where(usable, -c, 0) / b, jnp.where(usable, a, 0) / b
    is_slight = (abs(change) <= reach) & (abs(change * bend) < 1 / 64)
    change -= lax.stop_gradient(jnp.where(is_slight, 0, change))
    return 2 * change / (1 + jnp.sqrt(1 + 4 * change * bend))


def _log_slope(run: Run, f: Ratio, u: Any, ok: Any) -> Any:
    slope, bottom = (jnp.where(ok, horner(p, u), 1) for p in (f.slope()[0], f.bottom))
    is_level = (slope == 0) & run.mode.mends
    return jnp.where(is_level, -np.inf, log_abs(jnp.where(is_level, 1, slope) / bottom / bottom))


def _slope(f: Ratio, u: Any) -> Any:
    bottom = horner(f.bottom, u)
    return jnp.asarray(horner(f.slope()[0], u)) / bottom / bottom


def _shared(*values: Any) -> Any:
    """Without a barrier, XLA would compute these again for each use of them."""
    leaves, tree = jax.tree.flatten(values)
    arrays = iter(lax.optimization_barrier([a for a in leaves if type(a) is not int]))
    return jax.tree.unflatten(tree, [a if type(a) is int else next(arrays) for a in leaves])


def _cast_from(var: Var) -> list[Var]:
    op = var.producer
    return op.ins if op and op.name == "convert_element_type" else []
