"""Finds the fixed points of a batch of contractions. Arrays have a row for each."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...execution.rounding import exact, second_opinion, tracked
from ...facts.precision import epsilon
from .newton import Rows

# That reaches double precision with a Lipschitz constant of 0.998.
MAX_ITERATIONS = 20_000


class _Iteration(NamedTuple):
    """The state of the loop. The last four fields have an entry for each row.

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


def fixed_point(g: Rows, start: Any, roundoff: Any, tracks: bool) -> tuple[Any, Any]:
    """Iterates `g`, and says for each row whether that came to rest on a fixed point.

    `roundoff` is the coarsest rounding in `g`. It `tracks` if errors can be followed through `g`.
    """
    eps, size = epsilon(start.dtype), _norms(start)

    def step(state: _Iteration) -> _Iteration:
        count, x, damps, least, idle, _, _ = state
        change, scale = _norms((new := g(x)) - x), size + _norms(x)
        idle = jnp.where(change < least, 0, idle + 1)
        close = change <= 64 * eps * jnp.maximum(scale, 1)
        # The change stalls at rounding, or for a while before if `g` shrinks another norm.
        noisy = least <= 16 * roundoff * scale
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
        change, error = map(_norms, tracked(lambda: g(exact(last.x)) - exact(last.x)))
        limit = jnp.sqrt(2 * roundoff) * jnp.maximum(size + _norms(g(start)), 1)
        return change <= jnp.minimum(error, limit)

    is_hopeless = ~last.rests | ~jnp.isfinite(last.least)
    close = second_opinion(last.close, is_hopeless, explained) if tracks else last.close
    return last.x, close & last.rests


def _norms(x: Any) -> Any:
    size = jnp.maximum(jnp.abs(x).max(-1, keepdims=True), jnp.finfo(x.dtype).tiny)
    return size * jnp.linalg.norm(x / size, axis=-1, keepdims=True)
