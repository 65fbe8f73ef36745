"""Counts of the values that fall in each bin."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base import UsageError
from .statistic import Axes, BuiltIn, Shape, Statistic, check_real, is_float
from .totals import Count


def histogram(name: str, edges: Any, *, axes: Axes, where: str | None = None) -> Statistic:
    """The counts `[..., len(edges) - 1]`, as `np.histogram` gives them.

    A bin holds its lower edge, and the last one its upper edge too. Values outside the edges are in
    no bin, so make the outer edges infinite to count them. A NaN is an error.

    >>> signs = {"signs": jh.stats.histogram("h", [-jnp.inf, 0, jnp.inf], axes=0)}
    >>> jh.accumulate(lambda x: jh.sow(x, "h"), [jnp.array([-1.0, 0.0, 5.0])], signs)
    {'signs': Array([1, 2], dtype=int32)}
    """
    try:
        given = np.asarray(edges, np.float64)
    except (TypeError, ValueError):
        given = np.zeros(0)
    if given.ndim != 1 or given.size < 2 or not (given[1:] > given[:-1]).all():
        raise UsageError(
            "`edges` takes two or more numbers in increasing order, such as "
            f"`np.linspace(-1, 1, 51)`, but got {edges!r:.60}."
        )
    return _Histogram(name, axes, where, edges=tuple(given.tolist()))


class _Histogram(BuiltIn):
    shows_nan = False

    def start(self, shape: Shape, dtype: Any) -> Count:
        check_real(dtype)
        return Count.zeros((*shape, len(self.settings["edges"]) - 1))

    def update(self, state: Count, x: jax.Array, axes: Shape, where: jax.Array) -> Count:
        *kept, bins = state.words.shape[:-1]
        if x.dtype.itemsize < 4:
            x = x.astype(np.float32)
        lower, is_below = _compared(x, np.array(self.settings["edges"]))
        method = "compare_all" if bins <= 32 else "scan_unrolled"
        index = jnp.searchsorted(lower, x, "right", method=method) - 1
        rows = jnp.expand_dims(jnp.arange(math.prod(kept)).reshape(kept), axes)
        index = jnp.where(where & is_below & (index >= 0), index, bins)  # That one is dropped.
        counts = jnp.zeros((rows.size, bins), np.uint32).at[rows, index].add(1, mode="drop")
        return state.plus(counts.reshape(*kept, bins))

    def finish(self, state: Count) -> Any:
        return state.result()


def _compared(x: jax.Array, edges: np.ndarray) -> tuple[np.ndarray, Any]:
    """The least value of its dtype in each bin, and whether `x` is at most the last edge.

    Edges that were merely rounded to that dtype would put some values in the wrong bin.
    """
    if is_float(x.dtype):
        with np.errstate(over="ignore", under="ignore"):
            near = edges.astype(x.dtype)
            up, down = (np.nextafter(near, x.dtype.type(end)) for end in (np.inf, -np.inf))
        return np.where(near < edges, up, near)[:-1], x <= np.where(near > edges, down, near)[-1]
    limits = np.iinfo(x.dtype)
    *lower, top = (min(max(edge, limits.min - 1), limits.max + 1) for edge in edges.tolist())
    least = [max(math.ceil(edge), limits.min) for edge in lower if edge <= limits.max]
    if not least or top < limits.min:
        return np.zeros(1, x.dtype), False
    return np.array(least, x.dtype), x <= x.dtype.type(min(math.floor(top), limits.max))
