"""Inverts a function of one number that is put together from pieces.

Each piece's inverse gives a candidate, which counts if the function does take that piece there. A
value that two pieces reach, or that a flat one takes, has no single preimage. Undoing later steps
may round such a value off the flat piece, so `execute.py` solves once more with errors tracked.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...execution import implicit
from ...execution.matrices import precise
from ...execution.rounding import exact, snapped
from ...execution.run import Run, outside_range, several_preimages
from ...facts.bounds import may_be_singular
from ...facts.constants import evaluating
from ...facts.precision import epsilon
from ...graph.graph import Op, is_float
from ...graph.masks import ALL
from ...graph.rule import ONE_BRANCH, Obstacle, State, Step
from ...rules.elementwise import is_lossy
from ..span import aligned_span
from .cases import (
    DECIDING,
    NoPiecesError,
    Piece,
    ScalarFunction,
    inside,
    measured,
    measured_back,
    solved,
)
from .order import keeps_order
from .pointwise import Pairing, Pointwise

# They give one point a value of its own, which is a flat piece of no width.
_LONE = ("eq", "ne")


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    for root in stuck:
        if is_lossy(root) or not (span := aligned_span(root, state)) or span.rounds:
            continue
        # Known predicates are left to the rule for `where`, as long as that goes case by case.
        deciding = DECIDING if root.setting.by_case else {*DECIDING, "select_n"}
        is_only_abs = span.ops == [root] and root.name == "abs"  # Its own rule has refused it.
        if is_only_abs or not any(op.name in deciding for op in span.ops):
            continue
        function = ScalarFunction(span)
        try:
            pieces = function.pieces()
        except NoPiecesError as refusal:
            yield refusal.args[0]
            continue
        yield _never_unique(function, pieces) or _Piecewise(function, pieces).step()


def _never_unique(function: ScalarFunction, pieces: list[Piece]) -> Obstacle | None:
    """Refuses at once if constants show that every value is taken more than once."""
    sloped, last = [piece for piece in pieces if piece.plan], function.span.last
    if not sloped:
        reason = "it ends a function that is flat wherever it is continuous"
        return Obstacle(last, True, reason, ONE_BRANCH)
    if function.coefficients or len(sloped) == 1:
        return None
    if any(may_be_singular(op) for piece in pieces if piece.plan for op in piece.plan.graph.ops):
        return None
    with evaluating():
        ends = [[function.on(p, end, []) for end in function.ends(p, [])] for p in sloped]
    images = np.sort(np.array(ends))
    marks = np.unique(images)
    covers = (images[:, :1] <= marks[:-1]) & (images[:, 1:] >= marks[1:])
    if np.isnan(images).any() or not covers.size or (covers.sum(0) == 1).any():
        return None
    return Obstacle(last, True, "it ends a function whose pieces fold onto one another", ONE_BRANCH)


class _Candidate(NamedTuple):
    """A preimage, if it is `valid`. Candidates with one `place` differ only by rounding."""

    x: Any
    place: Any
    valid: Any


class _Piecewise(Pointwise):
    def __init__(self, function: ScalarFunction, pieces: list[Piece]) -> None:
        super().__init__(Pairing(function.span))
        self._function, self._pieces = function, pieces
        self._sloped = [piece for piece in pieces if piece.plan]
        self._eps = epsilon(function.dtype)
        self._flat = [piece for piece in pieces if not piece.plan]
        self._has_lone_points = any(
            op.name in _LONE and is_float(op.ins[0]) for op in self.span.ops
        )
        if self._flat or self._has_lone_points:
            function.span.last.setting.flats[function.span.last] = bool(self._flat)

    def step(self) -> Step:
        return dataclasses.replace(super().step(), keeps_order=self._keeps_order)

    def invert(self, run: Run, y: Any, values: Sequence[Any]) -> Any:
        x, found, alone = self._each(self._locate, *lax.stop_gradient((y, values)))
        self.require(run, found, outside_range(self.span.last))
        self._require_alone(run, alone)
        if run.mode.tracks:
            self.require(run, self._each(self._is_clear, y, values), "", on_errors=True)
        valid = run.where(self.span.columns, found & alone, False)
        x = jnp.where(valid, x, self._each(self._safe_point, *lax.stop_gradient((y, values))))
        f = functools.partial(self._each, functools.partial(self._owned, self._function.on))
        slope = functools.partial(self._each, functools.partial(self._owned, self._slope))
        return jnp.where(valid, implicit.root(f, slope, x, y, values), x)

    def check(self, run: Run, x: Any, y: Any, values: Sequence[Any]) -> None:
        alone = self._each(self._locate, y, values)[2]
        self._require_alone(run, alone & self._each(self._is_sloped, x, values))

    def _is_sloped(self, x: Any, values: Sequence[Any]) -> Any:
        """Whether `x` is on no flat piece, whose value XLA may round in two ways."""
        flat = [self._function.owns(piece, x, values) for piece in self._flat]
        return ~functools.reduce(jnp.logical_or, flat, jnp.array(False))

    def _is_clear(self, y: Any, values: Sequence[Any]) -> Any:
        """Whether more than the tracked errors part `y` from the value of each flat piece."""
        clear = self._locate(y, values, snapped)[2] if self._has_lone_points else jnp.array(True)
        for piece in self._flat:
            low, high = self._function.ends(piece, values)
            level = self._function.on(piece, exact(inside(low, high)), values)
            clear &= (snapped(y - level) != 0) | (low >= high)
        return clear

    def _require_alone(self, run: Run, alone: Any) -> None:
        self.require(run, alone, several_preimages(self.span.last))

    def log_slope(self, run: Run, x: Any, values: Sequence[Any]) -> Any:
        def log_slope(piece: Piece, x: Any, values: Sequence[Any]) -> Any:
            assert piece.plan is not None
            return measured(piece.plan, x, values)[0]

        return self._each(functools.partial(self._owned, log_slope), x, values)

    def log_slope_back(self, run: Run, x: Any, y: Any, values: Sequence[Any]) -> Any:
        def log_slope(pair: tuple[Any, Any], values: Sequence[Any]) -> Any:
            (x, y), result = pair, jnp.ones_like(pair[0])
            for piece, taken, spare in self._owners(x, values):
                assert piece.plan is not None
                # Rounding may have put a `y` on a join just outside the range of its piece.
                fits = taken & solved(piece.plan, *lax.stop_gradient((y, values)))[1]
                again = self._function.on(piece, jnp.where(taken & ~fits, x, spare), values)
                own = measured_back(piece.plan, jnp.where(fits, y, again), values)
                result = jnp.where(taken, own, result)
            return result

        return self._each(log_slope, (x, y), values)

    def _keeps_order(self, runs: Sequence[Run]) -> Any:
        a, b = (precise(run.read(self.span.x)) for run in runs)
        lost = jnp.isnan(a) | jnp.isnan(b)
        ends = (
            jnp.where(lost, -np.inf, jnp.minimum(a, b)),
            jnp.where(lost, np.inf, jnp.maximum(a, b)),
        )
        ok = self._each(self._is_monotone, ends, self.span.values(runs[0]))
        return runs[0].where(self.span.columns, ok, True).all()

    def _is_monotone(self, between: tuple[Any, Any], values: Sequence[Any]) -> Any:
        """Whether each piece is monotone `between` two ends, and all slopes and jumps agree."""
        rows = []
        for piece in self._pieces:
            low, high = (jnp.clip(end, *between) for end in self._function.ends(piece, values))
            f = functools.partial(self._function.on, piece)
            ok = keeps_order(piece.plan, low, high, values) if piece.plan else True
            edges = [part for end in (low, high) for part in self._value_at(f, end, values)]
            rows.append((low, high, ok, self._slope(piece, inside(low, high), values), *edges))
        low, high, ok, slope, first, first_slack, last, last_slack = map(
            jnp.array, zip(*rows, strict=True)
        )
        used = low < high
        follows = used[:, None] & used & (high[:, None] <= low)
        jumps, slack = first - last[:, None], first_slack + last_slack[:, None]

        def never(sign: int) -> Any:
            within = (sign * slope > 0) | (sign * (last - first) > first_slack + last_slack)
            return ~(used & within).any() & (~follows | (sign * jumps <= slack)).all()

        return (ok | ~used).all() & (never(1) | never(-1))

    def _each(self, f: Callable[..., Any], array: Any, values: Sequence[Any]) -> Any:
        """Maps a function of a scalar and its coefficients over the elements."""
        known = dict(zip(self.span.reads, values, strict=True))
        own, rank = [], len(self.span.x.shape)
        for var in self._function.coefficients:
            value = precise(known[var]) if is_float(var) else jnp.asarray(known[var])
            if var.live and self.span.rows is not ALL and is_float(var):
                value = jnp.where(self.span.rows.array(known.get), value, 0.5)
            own.append(value.reshape((1,) * (rank - value.ndim) + value.shape))
        for axis in reversed(range(rank)):
            f = jax.vmap(f, (0, [None if x.shape[axis] == 1 else 0 for x in own]))
        return f(array, [jnp.squeeze(x) for x in own])

    def _slope(self, piece: Piece, x: Any, values: Sequence[Any]) -> Any:
        return jax.jvp(lambda x: self._function.on(piece, x, values), (x,), (jnp.ones_like(x),))[1]

    def _safe_point(self, _: Any, values: Sequence[Any]) -> Any:
        """A point on a sloped piece, to stand in for an invalid preimage."""
        ends = [self._function.ends(piece, values) for piece in self._sloped]
        return jnp.select([low < high for low, high in ends], [inside(*own) for own in ends])

    def _owned(self, f: Callable[..., Any], x: Any, values: Sequence[Any]) -> Any:
        """`f` of the piece that `x` is on. The others get a point of their own, to make no NaN."""
        result = jnp.ones_like(x)
        for piece, taken, spare in self._owners(x, values):
            result = jnp.where(taken, f(piece, jnp.where(taken, x, spare), values), result)
        return result

    def _owners(self, x: Any, values: Sequence[Any]) -> Iterator[tuple[Piece, Any, Any]]:
        """Each sloped piece, whether `x` is on it, and a point that is."""
        function, (at, still) = self._function, lax.stop_gradient((x, values))
        ends = [function.ends(piece, still) for piece in self._sloped]
        # A point on a cut goes to the piece that the comparisons pick, or else to a neighbour.
        claims = [
            ((at >= low) & (at <= high) & (low < high)) + 2 * function.owns(piece, at, still)
            for piece, (low, high) in zip(self._sloped, ends, strict=True)
        ]
        best = functools.reduce(jnp.maximum, claims)
        for piece, claim, own in zip(self._sloped, claims, ends, strict=True):
            yield piece, (claim == best) & (claim > 0), inside(*own)

    def _locate(self, y: Any, values: Sequence[Any], snap: Any = None) -> tuple[Any, Any, Any]:
        """A preimage, whether there is one, and whether there is no other."""
        function, alone = self._function, jnp.array(True)
        strict, on_cuts = [], dict[Any, _Candidate]()
        for piece in self._pieces:
            low, high = function.ends(piece, values)
            middle = inside(low, high)
            level = function.on(piece, middle, values)
            if not piece.plan:
                alone &= (y != level) | (low >= high)
                continue
            # A coefficient may flatten or fold a piece, which then offers no preimage at all.
            alone &= measured(piece.plan, middle, values)[1] | ~jnp.isfinite(level) | (low >= high)
            x, valid = solved(piece.plan, y, values)
            place = x
            for end, known in ((low, piece.low), (high, piece.high)):
                if piece.cuts or np.isfinite(known):
                    reaches = self._near(functools.partial(function.on, piece), end, y, values)
                    place = jnp.where(reaches, end, place)
                    at_end = self._near(function, end, y, values, snap) & (low < high)
                    on_cuts[(len(on_cuts),) if piece.cuts else known] = _Candidate(end, end, at_end)
            valid &= function.owns(piece, x, values) & (x >= piece.low) & (x <= piece.high)
            strict.append(_Candidate(x, place, valid))

        candidates = [*strict, *on_cuts.values()]
        x, place = (_first(candidates, field) for field in (0, 1))
        for other in candidates:
            close = jnp.abs(other.place - place) <= self._eps ** (2 / 3) * jnp.abs(place)
            alone &= close | (other.x == x) | ~other.valid
        return x, functools.reduce(jnp.logical_or, (c.valid for c in candidates)), alone

    def _near(
        self, f: Callable[..., Any], end: Any, y: Any, values: Sequence[Any], snap: Any = None
    ) -> Any:
        """Whether only rounding parts `y` from the value at the end of a piece."""
        value, slack = self._value_at(f, end, values)
        near = jnp.abs(snap(y - value) if snap else y - value) <= slack
        return jnp.isfinite(end) & jnp.isfinite(value) & near

    def _value_at(self, f: Callable[..., Any], end: Any, values: Sequence[Any]) -> tuple[Any, Any]:
        """The value of `f` at the end of a piece, and how far rounding may move a finite one."""
        value, change = jax.jvp(lambda x: f(x, values), (end,), (end,))
        size = sum(jnp.where(jnp.isfinite(x), jnp.abs(x), 0) for x in (value, change))
        return value, 8 * self._eps * size


def _first(candidates: Sequence[_Candidate], field: int) -> Any:
    result = candidates[-1][field]
    for candidate in candidates[-2::-1]:
        result = jnp.where(candidate.valid, candidate[field], result)
    return result
