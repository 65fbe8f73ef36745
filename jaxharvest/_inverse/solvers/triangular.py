"""Inverts `y[i] = f(x[i], x[:i])` that is assumed monotone in `x[i]`, as neural flows are.

No part of it is a transformer that could be planned, so each level of elements takes a search.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..execution import implicit
from ..execution.matrices import precise
from ..execution.run import Binding, Run, place
from ..facts.constants import evaluating
from ..graph.graph import Op
from ..graph.masks import ALL
from ..graph.rule import Obstacle, State, Step
from ..rules.scalars import log_abs
from . import roots
from .dependence import Zeros, count_levels, follow
from .pointwise import steadily
from .span import Span, shortest_spans

# Finding the structure takes a pass for each element.
MAX_ELEMENTS = 1024


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    trusted = (op for op in stuck if "monotone" in op.setting.assume)
    for root, span in shortest_spans(trusted, state):
        if root.name == "custom_inverse":
            continue  # A rule that declines is not bypassed.
        if span.x.shape != span.y.shape or not 1 < span.x.size <= MAX_ELEMENTS:
            continue
        if span.rows is span.columns is ALL and (levels := _levels(span)) is not None:
            triangle = _Triangle(span, levels)
            yield span.step(triangle.solve, triangle.measure, mixes=True)


def _levels(span: Span) -> np.ndarray | None:
    """How many elements in turn each must wait for, if there are some and none waits for itself."""
    support, shape, size = functools.cache(zeros := Zeros()), span.x.shape, span.x.size

    def reached(marks: np.ndarray) -> np.ndarray:
        made = follow(span.ops, {span.x: marks.reshape(shape)}, span.unknown, support)
        return np.broadcast_to(made.get(span.y, False), shape).ravel()

    with evaluating():
        affects = np.stack(list(map(reached, np.eye(size, dtype=bool))))
    if zeros.masks or not affects.diagonal().all():
        return None
    np.fill_diagonal(affects, False)
    levels = count_levels(lambda unsolved: affects[unsolved].any(0), np.ones(size, bool))
    return levels.reshape(shape) if levels is not None and levels.any() else None


class _Triangle:
    def __init__(self, span: Span, levels: np.ndarray) -> None:
        self._span, self._levels, self._count = span, levels, int(levels.max()) + 1

    def _diagonal(self, x: Any, values: Sequence[Any]) -> Any:
        x = self._span.off_kinks(x)

        def slopes(level: Any) -> Any:
            own = self._levels == level
            probe = jnp.where(own, jnp.ones_like(x), 0)
            return jnp.where(
                own, jax.jvp(lambda x: self._span(x, values, steadily), (x,), (probe,))[1], 0
            )

        return jax.vmap(slopes)(jnp.arange(self._count)).sum(0)

    def solve(self, run: Run) -> None:
        span, values = self._span, self._span.values(run)
        y = place(precise(run.read(span.y)), span.x)
        target, still = lax.stop_gradient((y, values))

        def search(level: Any, state: Any) -> Any:
            (x, ok), own = state, self._levels == level

            def f(trial: Any) -> Any:
                return span(jnp.where(own, trial, x), still, steadily)

            root, found = roots.search(f, target, *span.limits(), own, span.start(y.dtype))
            return jnp.where(own & found, root, x), ok | (own & found)

        start = jnp.zeros_like(target) + span.start(y.dtype)
        x, ok = lax.fori_loop(0, self._count, search, (start, jnp.zeros_like(target, bool)))
        run.require(ok, f"The value is outside the range of {span.last}.")
        # Scaled by the diagonal, the Jacobian is the identity plus a nilpotent part.
        x = implicit.fixed_point(
            lambda x, given: x + (given[1] - span(x, given[2:], steadily)) / given[0],
            lambda g, v, _: lax.fori_loop(0, self._count, lambda _, v: g(v), v),
            x,
            [self._diagonal(x, still), y, *values],
        )
        self._record(run, x, values)
        run.write(span.x, Binding(x))

    def measure(self, run: Run) -> None:
        run.evaluate(self._span.last)
        self._record(run, precise(run.read(self._span.x)), self._span.values(run))

    def _record(self, run: Run, x: Any, values: Sequence[Any]) -> None:
        if run.mode.log_det:
            run.add(self._span.last, log_abs(self._diagonal(x, values)))
