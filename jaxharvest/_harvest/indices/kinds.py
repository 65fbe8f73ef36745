"""Finds which shapes of execution an index addresses. The others need not fit it."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from ..._interpreter import Extent, kinds_in
from ..._runtime import Layout
from .at import Index, Slice


def addressed_kinds(index: Index, extent: Extent, layout: Layout, start: Any = 0) -> set[Hashable]:
    """The kinds that `index` may address in `extent`, which begins at the row `start`."""
    lanes, leading = len(layout.lanes), len(layout.shape)
    if None in layout.append or ... in index.items[:leading]:
        return kinds_in(extent.stretches, [])
    items = index.by_axis(max(leading, len(index.items)))[lanes:leading]
    sizes = [None if layout.is_growing(a) else layout.shape[a] for a in range(lanes, leading)]
    return kinds_in(extent.stretches, list(map(_picks_any, items, sizes)), start)


def _picks_any(item: Any, size: Any) -> Callable[[range], bool]:
    """For an item of an index, whether it may pick any of some rows. `size` may be unknown."""
    is_sized = isinstance(size, int)
    if isinstance(item, Slice) and (is_sized or not item.counts_back):
        taken = range(size if is_sized else np.iinfo(np.int32).max)[slice(*item)]
        return lambda rows: any(row in taken for row in rows)
    if isinstance(item, Slice | jax.core.Tracer) or not (is_sized or np.all(np.asarray(item) >= 0)):
        return lambda rows: True
    named = np.asarray(item, float)
    named = np.where(named < 0, named + (size or 0), named)
    return lambda rows: bool(np.any((rows.start <= named) & (named < rows.stop)))
