"""Inverts `y = x + g(x)`, where `g` is assumed to be a contraction, by iterating `x = y - g(x)`.

The log-determinant is exact: it comes from the dense Jacobian of each independent block.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..execution import implicit
from ..execution.blocks import Blocks, flatten, pick, unflatten
from ..execution.rounding import exact, second_opinion, tracked
from ..execution.run import Binding, Run, place
from ..graph.graph import Op
from ..graph.rule import OR_CUSTOM, Obstacle, State, Step
from .span import Span, SpanSolver, off_kinks, shortest_spans

# That reaches double precision with a Lipschitz constant of 0.998.
MAX_ITERATIONS = 20_000


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    for root, span in shortest_spans(stuck, state):
        if span.is_aligned or not span.is_residual:
            continue
        if "contractive" in root.setting.assume:
            yield _Residual(span).step()
        else:
            reason = "it has the form `x + g(x)`, and `g` mixes elements"
            remedy = 'If `g` is a contraction, pass `assume="contractive"`' + OR_CUSTOM
            yield Obstacle(root, False, reason, remedy)


class _Iteration(NamedTuple):
    """The state of the loop. The last four fields have an entry for each block.

    Attributes:
        damps: Whether steps are halved. Coarse rounding would otherwise keep up a wide oscillation.
        least: The smallest change so far, which was `idle` steps ago.
        close: Whether the last change was small enough for a fixed point.
        rests: Whether going on would not help.
    """

    steps: Any
    x: Any
    damps: Any
    least: Any
    idle: Any
    close: Any
    rests: Any


class _Residual(SpanSolver):
    def __init__(self, span: Span) -> None:
        self.span, components = span, span.components()
        self._blocks = Blocks(*(components.labels({var: span.rows}) for var in (span.y, span.x)))

    def _f(self, x: Any, values: Sequence[Any]) -> Any:
        """The span on its rows, and the identity elsewhere."""
        span = self.span
        return span.within(span.rows, values, span(x, values), x)

    def _norms(self, x: Any) -> Any:
        """The norm of each block, since the examples of a batch may differ in scale."""
        parts = [pick(flatten([x]), group.columns) for group in self._blocks.groups]
        sizes = [jnp.maximum(jnp.abs(part).max(-1), jnp.finfo(x.dtype).tiny) for part in parts]
        pairs = zip(parts, sizes, strict=True)
        return flatten(
            [size * jnp.linalg.norm(part / size[:, None], axis=-1) for part, size in pairs]
        )

    def _iterate(self, g: Callable[[Any], Any], start: Any) -> tuple[Any, Any]:
        """A fixed point of `g`, and whether the iteration came to rest on it."""
        eps, size = float(jnp.finfo(start.dtype).eps), self._norms(start)
        coarse = self.span.roundoff()

        def step(state: _Iteration) -> _Iteration:
            count, x, damps, least, idle, _, _ = state
            change, scale = self._norms((new := g(x)) - x), size + self._norms(x)
            idle = jnp.where(change < least, 0, idle + 1)
            close = change <= 64 * eps * jnp.maximum(scale, 1)
            # The change stalls at rounding, or for a while before if `g` shrinks another norm.
            noisy = least <= 16 * coarse * scale
            patience = jnp.where(close, 4, jnp.where(noisy, 16, 256))
            rests = ~(change > eps * scale) | (idle >= patience)
            damps |= (noisy & ~close & (idle >= 4)).any()
            new = jnp.where(damps, x / 2 + new / 2, new)
            return _Iteration(count + 1, new, damps, jnp.minimum(change, least), idle, close, rests)

        no = size < 0
        first = _Iteration(no.sum(), start, no.any(), size + np.inf, no.astype(np.int32), no, no)
        last = lax.while_loop(lambda s: (s.steps < MAX_ITERATIONS) & ~s.rests.all(), step, first)

        def explained() -> Any:
            """Whether rounding explains the last change. Divergence inflates it, hence a cap."""
            change, error = map(self._norms, tracked(lambda: g(exact(last.x)) - exact(last.x)))
            limit = jnp.sqrt(2 * coarse) * jnp.maximum(size + self._norms(g(start)), 1)
            return change <= jnp.minimum(error, limit)

        close = second_opinion(last.close, ~last.rests | ~jnp.isfinite(last.least), explained)
        return last.x, (close & last.rests).all()

    def solve(self, run: Run, y: Any, values: Sequence[Any]) -> Binding:
        span = self.span
        given = [place(run.where(span.rows, y, 0.5), span.x), *values]

        def g(x: Any, given: Sequence[Any]) -> Any:
            return x + (given[0] - self._f(x, given[1:]))

        still = lax.stop_gradient(given)
        start = _jax.vary(still[0], frozenset().union(*map(_jax.varying, given)))
        x, ok = self._iterate(lambda x: g(x, still), start)
        run.require(ok, f"The iteration for {span.last} did not converge. Is it a contraction?")
        x = jnp.where(ok, x, span.start(x.dtype))
        x = jnp.where(ok, implicit.fixed_point(g, self._repeat, x, given), x)
        self.measure(run, x, values)
        return Binding(x)

    def _repeat(self, g: Callable[[Any], Any], start: Any, _: Any) -> Any:
        x, ok = self._iterate(g, start)
        return jnp.where(ok, x, jnp.nan)

    def measure(self, run: Run, x: Any, values: Sequence[Any]) -> None:
        span = self.span
        if not run.mode.log_det:
            return
        self._blocks.check_log_det(span.last, max(var.size for var in span.unknown))

        def flat(x: Any) -> Any:
            return flatten([self._f(place(unflatten(x, [span.x])[0], span.x), values)])

        for jacobians in self._blocks.jacobians(flat, flatten([off_kinks(span.ops, x)])):
            run.add(span.last, jnp.linalg.slogdet(jacobians)[1])
