"""Inverts a spline that is wrapped round a circle: `spline(x) % period`.

Whole periods are added to the value until it lies in the spline's range, which `walk.py` solves.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...execution.rounding import exact
from ...execution.run import Binding, Run, outside_range, place
from ...graph.graph import Op
from ...graph.rule import State, Step
from ..scalar.pointwise import Pairing, steadily
from ..span import Override, spans
from .ratios import NotRationalError
from .walk import Spline, Walk, is_bounded, may_be_spline

# A shift and a scale or two may come between a spline and its remainder.
_MAX_SPANS = 8


def solver(stuck: list[Op], state: State) -> Iterator[Step]:
    for root in stuck:
        if root.name == "remainder" and "bijective" not in root.setting.assume:
            yield from _steps(root, state)


def _steps(root: Op, state: State) -> Iterator[Step]:
    tried = itertools.islice(spans(root, state), _MAX_SPANS)
    span = next((own for own in tried if is_bounded(own) and may_be_spline(own)), None)
    if not span or span.rounds or root.ins[1] in span.unknown:
        return
    if (pairing := Pairing.of(span)) and pairing.owner is None:
        with contextlib.suppress(NotRationalError):
            if (spline := _Circular(pairing)).may_be_monotone():
                yield spline.step()


class _Circular(Spline):
    """`spline(x) % period`, which is one-to-one if the spline's values span one period at most."""

    def __init__(self, pairing: Pairing) -> None:
        super().__init__(pairing, assumed=False)
        self._may_be_flat = False  # The value of a flat end may come round again.

    def step(self) -> Step:
        return dataclasses.replace(super().step(), keeps_order=None)

    def f(self, x: Any, values: Sequence[Any], override: Override | None = None) -> Any:
        """The function without its remainder."""

        def unwrapped(op: Op, args: list[Any]) -> Sequence[Any] | None:
            return args[:1] if op is self.span.last else (override or steadily)(op, args)

        return super().f(x, values, unwrapped)

    def _window(self, like: Any, values: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The spline's first value, one from further on, and the period."""
        span, zeros = self.span, jnp.zeros_like(like)
        low, high = (
            zeros + np.where(np.isfinite(end), end, 0).astype(like.dtype) for end in span.limits()
        )
        period = values[list(span.reads).index(span.last.ins[1])]
        first = self._stretch(values, low, low).formula(0)
        return zeros + first, self.f(low / 2 + high / 2, values), jnp.asarray(period, like.dtype)

    def _fits(self, w: Walk, values: Sequence[Any]) -> Any:
        first, _, period = self._window(w.last, lax.stop_gradient(values))
        return abs(w.last - first) <= abs(period) + self._rounding * w.size

    def _walked(self, run: Run, y: Any, values: Sequence[Any], x: Any = None) -> tuple[Walk, Any]:
        w, ok = super()._walked(run, y, values, x)
        fits = self._fits(w, values)
        self.require(
            run, fits, f"The operand of {self.span.last} ranges over more than one period."
        )
        return w, ok & fits

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        y = place(y, self.span.x)
        first, later, period = self._window(y, values)
        stride, share = jnp.where(later < first, -1, 1) * abs(period), y / period
        # Of the two ends of a whole period, the first is taken.
        blur = 2 * self._eps * (abs(first / period) + 1)
        turns = lax.stop_gradient(jnp.ceil((first - y) / stride - blur))
        is_rest = abs(share - 0.5) <= 0.5 + self._rounding
        self.require(run, is_rest, outside_range(self.span.last))
        return super().solve(run, y + stride * exact(jnp.where(is_rest, turns, 0)), values)
