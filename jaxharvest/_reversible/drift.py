"""Tells the drift of rounding from a rebuilt carry that would give a wrong gradient."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

_MOST = 0.01


def agrees(rebuilt: Any, true: Any, last: Any, roundoff: Any, steps: int) -> Any:
    """Whether an array that was rebuilt over some steps has at least half its digits right.

    It inherits the rounding of later carries. So if the `last` is far larger, the relative error
    may be as large as that explains, up to 1%.
    """
    if not true.size:
        return True
    wide = jnp.promote_types(true.dtype, np.float32)
    rebuilt, true, last = (x.astype(wide) for x in (rebuilt, true, last))
    size, later = _typical(true), _typical(last)
    size = jnp.maximum(jnp.where(size > 0, size, later), jnp.finfo(wide).tiny)
    errors = jnp.where(rebuilt == true, 0, abs(rebuilt - true) / (abs(true) + size))
    inherited = jnp.minimum(4 * roundoff * math.sqrt(steps) * later / size, _MOST)
    return jnp.sqrt(jnp.mean(errors**2)) <= jnp.maximum(jnp.sqrt(2 * roundoff), inherited)


def _typical(x: Any) -> Any:
    """The geometric mean of the sizes that are not 0, so that a few huge ones hide no error."""
    counts = jnp.isfinite(x) & (x != 0)
    logs = jnp.log(jnp.where(counts, abs(x), 1))
    return jnp.where(counts.any(), jnp.exp(logs.sum() / jnp.maximum(counts.sum(), 1)), 0)
