"""Inverts `y[i] = f(x[i], x[:i])` that is assumed monotone in `x[i]`, as in neural flows.

Unlike in `sweeps.py`, `x[i]` passes through the network too, so no formula gives it. Each *level*
of elements, which depend only on earlier levels, takes a search.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...execution import implicit
from ...execution.run import Binding, Run, outside_range, place
from ...facts.constants import evaluating
from ...facts.zeros import Zeros
from ...graph.graph import Op
from ...graph.masks import ALL
from ...graph.rule import Obstacle, State, Step
from ...planner.dependence import count_levels, follow
from ...rules.scalars import log_abs
from ..scalar import roots
from ..scalar.pointwise import steadily
from ..span import Span, SpanSolver, off_kinks, shortest_spans

# Finding the structure takes a pass for each element.
MAX_ELEMENTS = 1024


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    trusted = (op for op in stuck if "monotone" in op.setting.assume)
    for root, span in shortest_spans(trusted, state):
        if root.name == "custom_inverse":
            continue  # If a user's rule declines, its body is not tried instead.
        if span.x.shape != span.y.shape or not 1 < span.x.size <= MAX_ELEMENTS:
            continue
        if span.rows is span.columns is ALL and (levels := _levels(span)) is not None:
            yield _Triangle(span, levels).step()


def _levels(span: Span) -> np.ndarray | None:
    """The level of each element. None if there is only one level, or dependence has a cycle."""
    zeros, shape, size = Zeros(), span.x.shape, span.x.size

    def reached(marks: np.ndarray) -> np.ndarray:
        made = follow(span.ops, {span.x: marks.reshape(shape)}, span.unknown, zeros)
        return np.broadcast_to(made.get(span.y, False), shape).ravel()

    with evaluating():
        affects = np.stack(list(map(reached, np.eye(size, dtype=bool))))
    if zeros.masks or not affects.diagonal().all():
        return None
    np.fill_diagonal(affects, False)
    levels = count_levels(lambda unsolved: affects[unsolved].any(0), np.ones(size, bool))
    return levels.reshape(shape) if levels is not None and levels.any() else None


class _Triangle(SpanSolver):
    def __init__(self, span: Span, levels: np.ndarray) -> None:
        self.span, self._levels, self._count = span, levels, int(levels.max()) + 1

    def _diagonal(self, x: Any, values: Sequence[Any]) -> Any:
        x = off_kinks(self.span.ops, x)

        def slopes(level: Any) -> Any:
            own = self._levels == level
            probe = jnp.where(own, jnp.ones_like(x), 0)
            _, slope = jax.jvp(lambda x: self.span(x, values, steadily), (x,), (probe,))
            return jnp.where(own, slope, 0)

        return jax.vmap(slopes)(jnp.arange(self._count)).sum(0)

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        span, y = self.span, place(y, self.span.x)
        target, still = lax.stop_gradient((y, values))

        def search(level: Any, state: Any) -> Any:
            (x, ok), own = state, self._levels == level

            def f(trial: Any) -> Any:
                return span(jnp.where(own, trial, x), still, steadily)

            root, found = roots.search(f, target, *span.limits(), own, span.start(y.dtype))
            return jnp.where(own & found, root, x), ok | (own & found)

        start = jnp.zeros_like(target) + span.start(y.dtype)
        x, ok = lax.fori_loop(0, self._count, search, (start, jnp.zeros_like(target, bool)))
        run.require(ok, outside_range(span.last))
        # Scaled by the diagonal, the Jacobian is the identity plus a nilpotent part.
        x = implicit.fixed_point(
            lambda x, given: x + (given[1] - span(x, given[2:], steadily)) / given[0],
            lambda g, v, _: lax.fori_loop(0, self._count, lambda _, v: g(v), v),
            x,
            [self._diagonal(x, still), y, *values],
        )
        self.measure(run, x, values)
        return Binding(x)

    def measure(self, run: Run, x: Any, values: Sequence[Any]) -> None:
        if run.mode.log_det:
            run.add(self.span.last, log_abs(self._diagonal(x, values)))
