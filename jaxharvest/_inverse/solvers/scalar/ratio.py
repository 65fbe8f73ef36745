"""Solves `y = (a x + b) / (c x + d)`, element by element. Softsign is two of these."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...execution.run import Run, outside_domain, outside_range
from ...facts.precision import epsilon
from ...graph.graph import Op
from ...graph.rule import Obstacle, State, Step
from ...rules.scalars import log_abs
from ..span import shortest_spans
from .pointwise import Pairing, Pointwise


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    for root, span in shortest_spans((op for op in stuck if op.name == "div"), state):
        if not span.is_aligned or span.rounds or not all(var in span.unknown for var in root.ins):
            continue
        if all(map(span.is_affine, span.ops[:-1])):
            yield _Ratio(Pairing(span)).step()


class _Ratio(Pointwise):
    def _coefficients(self, run: Run, like: Any, values: Sequence[Any]) -> list[Any]:
        span = self.span

        def parts(x: Any) -> list[Any]:
            made = span.evaluate(x, values, ops=span.ops[:-1])
            return [made[var] for var in span.last.ins]

        (b, d), (a, c) = jax.jvp(parts, (jnp.zeros_like(like),), (jnp.ones_like(like),))
        rounding = 4 * epsilon(like.dtype) * (jnp.abs(a * d) + jnp.abs(b * c))
        ok = jnp.abs(a * d - b * c) > rounding
        self.require(run, ok, f"The ratio at {span.last} is constant.")
        ok = run.where(span.columns, ok, False)
        return [
            jnp.where(ok, k, plain) for k, plain in zip((a, b, c, d), (1, 0, 0, 1), strict=True)
        ]

    def invert(self, run: Run, y: Any, values: Sequence[Any]) -> Any:
        a, b, c, d = self._coefficients(run, y, values)
        self.require(run, ok := a != c * y, outside_range(self.span.last))
        return (d * y - b) / jnp.where(ok, a - c * y, 1)

    def check(self, run: Run, x: Any, y: Any, values: Sequence[Any]) -> None:
        self.require(run, jnp.isfinite(y), outside_domain(self.span.last))

    def log_slope_back(self, run: Run, x: Any, y: Any, values: Sequence[Any]) -> Any:
        a, b, c, d = self._coefficients(run, y, values)
        return 2 * log_abs(jnp.where(a != c * y, a - c * y, 1)) - log_abs(a * d - b * c)

    def log_slope(self, run: Run, x: Any, values: Sequence[Any]) -> Any:
        a, b, c, d = self._coefficients(run, x, values)
        return log_abs(a * d - b * c) - 2 * log_abs(c * x + d)
