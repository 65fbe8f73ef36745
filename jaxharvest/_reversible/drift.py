"""Tells the drift of rounding from a rebuilt carry that would give a wrong gradient."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._interpreter import nan_unless

_MOST, _STRICTEST = 0.01, 1 / 64


def mean_size(x: Any) -> Any:
    return abs(lax.stop_gradient(x)).sum(dtype=np.float32) / max(x.size, 1)


def agrees(rebuilt: Any, true: Any, last: Any, least: Any, roundoff: Any, steps: int) -> Any:
    """Whether an array that was rebuilt over some steps has at least half its digits right.

    It inherits the rounding of later carries. So if the `last` is far larger, the relative error
    may be as large as that explains, up to 1%. The same error was in the carry with the `least`
    mean size, so if that is smaller, less is allowed.
    """
    if not true.size:
        return True
    shrinking = jnp.clip(jnp.nan_to_num(least / mean_size(true), nan=1), _STRICTEST, 1)
    wide = jnp.promote_types(true.dtype, np.float32)
    rebuilt, true, last = (x.astype(wide) for x in (rebuilt, true, last))
    size, later = _typical(true), _typical(last)
    size = jnp.maximum(jnp.where(size > 0, size, later), jnp.finfo(wide).tiny)
    errors = jnp.where(rebuilt == true, 0, abs(rebuilt - true) / (abs(true) + size))
    inherited = jnp.minimum(4 * roundoff * math.sqrt(steps) * later / size, _MOST)
    allowed = jnp.maximum(jnp.sqrt(2 * roundoff), inherited)
    # One bad row of a large batch hardly moves the mean.
    for_each = jnp.clip(_MOST, 4 * allowed, 16 * allowed)
    allowed = jnp.maximum(shrinking * allowed, jnp.minimum(allowed, 4 * roundoff))
    return (jnp.sqrt(jnp.mean(errors**2)) <= allowed) & (errors.max() <= for_each)


def _typical(x: Any) -> Any:
    """The geometric mean of the sizes that are not 0, so that a few huge ones hide no error."""
    counts = jnp.isfinite(x) & (x != 0)
    logs = jnp.log(jnp.where(counts, abs(x), 1))
    return jnp.where(counts.any(), jnp.exp(logs.sum() / jnp.maximum(counts.sum(), 1)), 0)


@jax.custom_jvp
def marked(ok: Any, gradients: Any) -> Any:
    """The gradients, or NaN. A loop writes that in place, where a product may need a copy."""

    def spoil(state: Any) -> Any:
        return jnp.ones_like(ok), _times_nan_unless(state[0], state[1])

    return lax.while_loop(lambda state: ~state[0], spoil, (ok, gradients))[1]


@marked.defjvp
def _marked_jvp(primals: Any, tangents: Any) -> Any:
    return marked(*primals), _times_nan_unless(primals[0], tangents[1])


def _times_nan_unless(ok: Any, arrays: Any) -> Any:
    return jax.tree.map(lambda x: nan_unless(ok, [x], only_scales=True)[0], arrays)
