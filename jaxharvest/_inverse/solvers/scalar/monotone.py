"""Inverts an elementwise function that is proved or assumed to be monotone, by a search."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...execution import implicit
from ...execution.run import Run, outside_range
from ...facts.constants import constant, evaluating, fixed
from ...facts.precision import epsilon
from ...graph.graph import Op, Var
from ...graph.rule import Obstacle, State, Step, rule_of
from ...rules.elementwise import ScalarRule, is_lossy
from ...rules.scalars import log_abs
from ..span import Span, interior, spans
from . import enclosures, roots
from .cases import ASSUME, DECIDING
from .pointwise import Pairing, Pointwise, steadily

# So many spans are tried, since `sin`, say, may be monotone together with what comes before it.
_TRIES = 3
_KINKS = ("max", "min", "clamp", "abs")


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    for root in stuck:
        assume = root.setting.assume
        for grown, span in enumerate(itertools.islice(spans(root, state), _TRIES)):
            if root.name == "custom_inverse":
                break  # If a user's rule declines, its body is not tried instead.
            if is_lossy(root) or (len(span.ops) == 1 and not span.is_aligned):
                break
            if len(span.ops) == 1 and isinstance(rule_of(root), ScalarRule) and _is_single(span):
                continue  # Its own rule has said why not.
            if span.rounds or not (pairing := Pairing.of(span)):
                break
            if "monotone" in assume or ("contractive" in assume and span.is_residual):
                yield _Monotone(pairing, span.limits()).step()
            elif not (span.is_aligned and any(op.name in DECIDING for op in span.ops)):
                found = _proved(pairing)
                yield from [found] if isinstance(found, Step) or not grown else []
            break


def _is_single(span: Span) -> bool:
    return sum(var in span.unknown for var in span.last.ins) == 1


def may_be_flat(span: Span) -> bool:
    """Whether its result is a known value on some stretch, as at the ends of a table.

    A spline clips only in choices that its last `where` hides, and is spared the second search.
    """
    flat: set[Var] = set()
    for op in span.ops:
        choices = op.ins[op.name == "select_n" :]
        moving = [var for var in choices if var in span.unknown]
        picks = op.name in ("max", "min", "clamp") or (
            op.name == "select_n" and op.ins[0] in span.unknown
        )
        if (picks and len(moving) < len(choices)) or (moving and flat.issuperset(moving)):
            flat.update(op.outs)
    return span.y in flat


def _proved(pairing: Pairing) -> Step | Obstacle:
    span, reason = pairing.span, "it ends a function of one number whose slope may change sign"
    try:
        if defined := enclosures.proved_range(span):
            return _Monotone(pairing, [np.clip(end, *defined) for end in span.limits()]).step()
        if all((value := fixed(var)) is not None and value.size == 1 for var in span.reads):
            return Obstacle(span.last, False, reason, ASSUME)
        values = [constant(var) for var in span.reads]
        if all(value is not None for value in values):
            with evaluating():
                holds = np.asarray(enclosures.certificate(span, values))
            if (holds | ~span.rows.bits(span.y.shape)).all():
                return _Monotone(pairing, span.limits()).step()
        elif enclosures.may_certify(span):
            return _Monotone(
                pairing, span.limits(), certifies="bijective" not in span.last.setting.assume
            ).step()
    except enclosures.UnprovableError as error:
        reason = f"it ends a function of one number, with no bound on the slope of {error.args[0]}"
    return Obstacle(span.last, False, reason, ASSUME)


class _Monotone(Pointwise):
    """Searches between `limits`. If it `certifies`, the proof runs on the traced coefficients."""

    def __init__(self, pairing: Pairing, limits: Sequence[Any], certifies: bool = False) -> None:
        super().__init__(pairing)
        (self._low, self._high), self._certifies = limits, certifies
        self._has_kinks = any(op.name in (*_KINKS, "select_n") for op in self.span.ops)
        self._may_be_flat = may_be_flat(self.span)
        if self._may_be_flat:
            self.span.last.setting.flats[self.span.last] = None

    def step(self) -> Step:
        return dataclasses.replace(super().step(), keeps_order=lambda runs: True)

    def _certify(self, run: Run, values: Sequence[Any]) -> None:
        if self._certifies:
            holds = enclosures.certificate(self.span, lax.stop_gradient(values))
            failure = f"The coefficients before {self.span.last} do not prove it monotone."
            self.require(run, self.pairing.to_x(holds), failure)

    def _start(self, like: Any, values: Sequence[Any]) -> Any:
        """A point where the function is defined. With `log` or the like, that takes a bisection."""
        span, start = self.span, interior(self._low, self._high, np, like.dtype)
        edges = {
            op.ins[0]: ends
            for op in span.ops
            if (ends := enclosures.source(op))
            and op.ins[0].shape == span.x.shape
            and op.ins[0] in span.unknown
        }
        if not edges:
            return start

        def way(x: Any) -> Any:
            def operands(x: Any) -> list[Any]:
                made = span.evaluate(x, values)
                return [made[var] for var in edges]

            each = zip(*jax.jvp(operands, (x,), (jnp.ones_like(x),)), edges.values(), strict=True)
            ways = (
                ((a <= low) * 1 - (a >= high)) * jnp.sign(jnp.nan_to_num(slope))
                for a, slope, (low, high) in each
            )
            lost = span.within(span.columns, values, ~jnp.isfinite(self.f(x, values)), False)
            return jnp.where(lost, jnp.sign(sum(ways)), jnp.zeros_like(like)).astype(like.dtype)

        return roots.follow_signs(way, self._low, self._high, jnp.zeros_like(like) + start)

    def invert(self, run: Run, y: Any, values: Sequence[Any]) -> Any:
        self._certify(run, values)
        target, still = lax.stop_gradient((y, values))
        active = self.span.columns.array(run.read)
        start, limits = self._start(target, still), (self._low, self._high)
        x, found = roots.search(lambda x: self.f(x, still), target, *limits, active, start)
        self.require(run, found, outside_range(self.span.last))
        if run.mode.tracks and self._may_be_flat:
            f = functools.partial(self.f, values=still)
            self.require(run, roots.is_sloped(f, x, target, *limits), "", on_errors=True)
        x = jnp.where(found, x, start)

        def slope(x: Any, values: Sequence[Any]) -> Any:
            own = self._slope(x, values)
            return jnp.where(own == 0, 1, own) if run.mode.mends else own

        return jnp.where(found, implicit.root(self.f, slope, x, y, values), x)

    def check(self, run: Run, x: Any, y: Any, values: Sequence[Any]) -> None:
        self._certify(run, values)

    def log_slope(self, run: Run, x: Any, values: Sequence[Any]) -> Any:
        slope = run.where(self.span.columns, self._slope(x, values), 1)
        if not run.mode.mends:
            return log_abs(slope)
        return jnp.where(slope == 0, -jnp.inf, log_abs(jnp.where(slope == 0, 1, slope)))

    def _slope(self, x: Any, values: Sequence[Any]) -> Any:
        """The slope at `x`, or a few ulps beside it if autodiff gives no true slope there.

        At a kink JAX averages the two sides, and a spline's `clip` may be flat for a few ulps.
        """
        if self._has_kinks:
            at, still = lax.stop_gradient((x, values))
            smooth = jnp.abs(self.slope(at, still, self._poisoning_ties)) > 0
            nudge = 8 * epsilon(x.dtype) * jnp.maximum(jnp.abs(at), 1)
            inside = at + nudge <= np.asarray(self._high, x.dtype)
            x = x + jnp.where(smooth, 0, jnp.where(inside, nudge, -nudge))
        return self.slope(x, values)

    def _poisoning_ties(self, op: Op, args: list[Any]) -> Sequence[Any] | None:
        """Makes the slope NaN wherever it passes through a kink."""
        if op.name not in _KINKS or not jnp.issubdtype(op.out.dtype, jnp.floating):
            return steadily(op, args)
        (out,) = self.span.apply(op, args)
        tie = out == 0 if op.name == "abs" else sum((x == out).astype(np.int8) for x in args) > 1
        return [jnp.where(tie, _poisoned(out), out)]


_poisoned = jax.custom_jvp(lambda x: x)
_poisoned.defjvps(lambda tangent, *_: tangent * np.nan)
