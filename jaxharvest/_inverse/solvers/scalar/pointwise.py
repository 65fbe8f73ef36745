"""The base of the solvers for a span in which each result depends on an unknown of its own."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...execution.matrices import precise
from ...execution.pieces import rearrangement
from ...execution.rounding import exact, snapped
from ...execution.run import Binding, Run, place, several_preimages
from ...facts.bounds import hull, may_be_singular
from ...facts.constants import fixed
from ...graph.graph import Op, Var, is_float, live_operands, memoised
from ...graph.links import ids
from ...graph.rule import Step
from ...planner.dependence import follow, numbered, owners
from ..span import Override, Span, SpanSolver


class Pairing(NamedTuple):
    """Pairs the rows of a span with its columns.

    Attributes:
        owner: For each element of `y`, the flat index of its partner in `x`, or -1.
        owned: The reverse. Both are None if partners stand in the same place.
    """

    span: Span
    owner: np.ndarray | None = None
    owned: np.ndarray | None = None

    @classmethod
    def of(cls, span: Span) -> Self | None:
        if span.is_aligned:
            return cls(span)
        starts = numbered(span.x, span.columns)
        up, down = (
            follow(span.ops, {span.x: n}, {**span.unknown, span.y: span.rows}) for n in starts
        )
        return cls.from_marks(span, up.get(span.y), down.get(span.y))

    @classmethod
    def from_marks(cls, span: Span, up: Any, down: Any) -> Self | None:
        x, y = span.x, span.y
        if up is None or (owner := owners(up, down, x, y)) is None:
            return None
        rows, columns = span.rows.bits(y.shape), span.columns.bits(x.shape)
        if not np.array_equal(np.sort(owner[rows]), np.flatnonzero(columns)):
            return None
        if x.shape == y.shape and (owner == ids(x.shape))[rows].all():
            return cls(span) if span.rows.same(span.columns) else None
        if span.rows.key or span.columns.key:
            return None
        owned = np.full(x.size, -1, np.int32)
        owned[owner[rows]] = np.flatnonzero(rows)
        return cls(span, np.where(rows, owner, -1), owned.reshape(x.shape))

    def to_x(self, array: Any) -> Any:
        shape = self.span.y.shape
        array = jnp.broadcast_to(array, shape)
        return array if self.owned is None else rearrangement(shape, self.owned)(array)

    def to_y(self, array: Any) -> Any:
        return array if self.owner is None else rearrangement(self.span.x.shape, self.owner)(array)


class Pointwise(SpanSolver):
    """Subclasses see only arrays that are laid out like `x`."""

    mixes = False

    def __init__(self, pairing: Pairing) -> None:
        self.pairing, self.span = pairing, pairing.span

    def step(self) -> Step:
        """A span that replaces NaN or an infinity is flat where what it reads is undefined."""
        span, step = self.span, super().step()
        if not any(map(_tests_for_undefined, span.ops)):
            return step
        span.last.setting.flats.setdefault(span.last, None)

        def guarded(way: Callable[[Run], None], run: Run) -> None:
            way(run)
            y, values = self.pairing.to_x(precise(run.read(span.y))), span.values(run)
            for x in (np.nan, *(end for end in hull(span.x) if np.isinf(end))):
                level = self.f(jnp.full_like(y, x), lax.stop_gradient(values))
                gap = snapped(y - exact(jnp.where(jnp.isfinite(level), level, 0)))
                failure = several_preimages(span.last)
                self.require(run, (gap != 0) | ~jnp.isfinite(level), failure, on_errors=True)

        solve, measure = (functools.partial(guarded, way) for way in (step.solve, step.measure))
        return dataclasses.replace(step, solve=solve, measure=measure)

    def invert(self, run: Run, y: Any, values: Sequence[Any]) -> Any:
        """Returns `x`, and requires that it is the only one."""
        raise NotImplementedError

    def check(self, run: Run, x: Any, y: Any, values: Sequence[Any]) -> Any:
        """Going forwards, requires that no other `x` gives `y`."""

    def log_slope(self, run: Run, x: Any, values: Sequence[Any]) -> Any:
        raise NotImplementedError

    def log_slope_back(self, run: Run, x: Any, y: Any, values: Sequence[Any]) -> Any:
        """The same where `y` is given, which keeps the digits that `x` loses near a pole."""
        return self.log_slope(run, x, values)

    def f(self, x: Any, values: Sequence[Any], override: Override | None = None) -> Any:
        return self.pairing.to_x(self.span(x, values, override or steadily))

    def slope(self, x: Any, values: Sequence[Any], override: Override | None = None) -> Any:
        return jax.jvp(lambda x: self.f(x, values, override), (x,), (jnp.ones_like(x),))[1]

    def require(self, run: Run, ok: Any, failure: str, on_errors: bool = False) -> None:
        run.require(run.where(self.span.columns, ok, True), failure, on_errors)

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        x = self.invert(run, y := place(self.pairing.to_x(y), self.span.x), values)
        terms = self.pairing.to_x(run.terms(self.span.y)) if run.mode.per_element else None
        return Binding(x, self.record(run, lambda: self.log_slope_back(run, x, y, values), terms))

    def measure(self, run: Run, x: Any, values: Sequence[Any]) -> None:
        self.check(run, *lax.stop_gradient((x, self.f(x, values), values)))
        terms = self.record(run, lambda: self.log_slope(run, x, values), run.terms(self.span.x))
        if terms is not None:
            run.hand_on(self.span.y, self.pairing.to_y(terms), self.span.rows)

    def record(self, run: Run, log_slope: Callable[[], Any], terms: Any) -> Any:
        """Adds the log-slopes to the ledger, or to `terms` if those travel with the elements."""
        if not run.mode.log_det:
            return None
        span, own = self.span, run.real(log_slope())
        if terms is None:
            return run.add(span.last, own, span.x.shape, span.columns)
        return terms + run.where(span.columns, own, 0)


def _tests_for_undefined(op: Op) -> bool:
    """Whether it picks a float by a test for NaN or an infinity that may well hold."""
    tests = op.ins[:1] if op.name == "select_n" and is_float(op.out) else []
    while tests:
        if (own := tests.pop().producer) is None or not own.out.live:
            continue
        if not is_float(own.ins[0]):
            tests += [var for var in own.ins if var.dtype == np.bool_]
        elif _asks_if_finite(own) and memoised(own.ins[0], _may_be_undefined, _computed_from):
            return True
    return False


def _asks_if_finite(op: Op) -> bool:
    if op.name not in ("eq", "ne"):
        return op.name == "is_finite"
    other = fixed(op.ins[1])
    return op.ins[0] is op.ins[1] or (other is not None and bool(np.isinf(other).all()))


def _computed_from(var: Var) -> list[Var]:
    """`live_operands`, or for an input of a body the live operand that feeds it."""
    return [var.outer] if var.outer and var.outer.live else live_operands(var)


def _may_be_undefined(var: Var) -> bool:
    """On a whole stretch, as a logarithm is. A quotient fails only at single points."""
    op = var.producer
    is_singular = op is not None and op.name != "div" and may_be_singular(op)
    return is_singular or any(own.facts[_may_be_undefined] for own in _computed_from(var))


def _with_slope(f: Any, slope: Any) -> Any:
    steady = jax.custom_jvp(f)
    steady.defjvps(lambda tangent, _, x: tangent * slope(x))
    return steady


def _bell(x: Any) -> Any:
    return jnp.exp(-jax.nn.softplus(x) - jax.nn.softplus(-x))


# JAX computes these slopes from the function's value, so they round to zero once that saturates.
_STEADY = {
    "tanh": _with_slope(jnp.tanh, lambda x: 4 * _bell(2 * x)),
    "logistic": _with_slope(lax.logistic, _bell),
    "expm1": _with_slope(jnp.expm1, jnp.exp),
}


def steadily(op: Op, args: list[Any]) -> Sequence[Any] | None:
    """An `Override` that keeps slopes accurate in the tails."""
    return [_STEADY[op.name](args[0])] if op.name in _STEADY else None
