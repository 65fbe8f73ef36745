"""Turns a `jh.at` index into the `Address` of one leaf of a site."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._interpreter import Size, as_index
from ..._runtime import Layout, Misfit
from .address import WHOLE, Address, AxisSlice, Block, is_within
from .at import Index, Slice, Slot


def _is_checked(array: Any, size: Size) -> bool:
    """Whether an index can be compared with its axis's size before the program runs."""
    return isinstance(array, np.ndarray) and (size is None or isinstance(size, int))


def resolve(
    index: Index, layout: Layout, shape: tuple[Size, ...], drops: bool = False, wraps: bool = True
) -> Address:
    """Checks an index against a reaped shape, as far as that is known.

    If it `drops`, what is out of range is left for the program to skip. Unless it `wraps`, traced
    indices stay as they are given.
    """
    lanes, leading = len(layout.lanes), len(layout.shape)
    sizes = (*layout.shape, *shape)
    items = index.padded(len(sizes))
    if len(items) > len(sizes):
        raise Misfit(
            f"{index!r} has {len(items)} indices, but the reaped shape "
            f"{layout.describe(shape)} has only {len(sizes)} axes."
        )

    arrays = {}
    indexed = [axis for axis, item in enumerate(items) if isinstance(item, Slot)]
    for axis, array in zip(indexed, index.arrays, strict=True):
        mask = items[axis].size
        if None not in (mask, sizes[axis]) and mask != sizes[axis] and not layout.is_growing(axis):
            raise Misfit(
                f"a mask of size {mask} does not fit axis {axis} of the reaped shape "
                f"{layout.describe(shape)}."
            )
        if wraps or not isinstance(array, jax.core.Tracer):
            array = _from_start(index, _as_int32(index, array), layout, axis, sizes[axis])
        is_own = axis >= leading and _is_checked(array, sizes[axis])
        skipped = drops and is_own and not is_within(array, sizes[axis])
        arrays[axis] = jnp.asarray(array) if skipped else array
    try:
        block = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        raise Misfit(f"the index arrays of {index!r} do not broadcast together.") from None

    # NumPy puts the block where the index arrays are if they are side by side, and else first.
    places = [i for i, item in enumerate(index.items) if isinstance(item, Slot)]
    start = indexed[0] if places and places[-1] - places[0] < len(places) else 0
    dims: list[int | Block] = [axis for axis in range(len(items)) if axis not in arrays]
    dims[start:start] = map(Block, range(len(block)))

    def owned(axis: int) -> bool:
        shapes = (array.shape for a, array in arrays.items() if a < leading)
        return any(
            len(s) >= len(block) - axis and s[axis - len(block)] == block[axis] for s in shapes
        )

    slices = [None if axis in arrays else item for axis, item in enumerate(items)]
    spans = [s and _span(index, s, layout, axis) for axis, s in enumerate(slices[:leading])]
    address = Address(
        arrays,
        None,
        tuple(spans),
        tuple(slices[leading:]),
        shape,
        lanes,
        tuple(dims),
        block,
        tuple(map(owned, range(len(block)))),
        frozenset(axis for axis, array in arrays.items() if not _is_checked(array, sizes[axis])),
    )
    if not drops:
        address.check_known(index, layout)
    return address


def _as_int32(index: Index, array: Any) -> Any:
    limit = np.iinfo(np.int32).max - 1
    if type(array) is int:
        return np.array(min(max(array, -limit), limit), np.int32)
    if not isinstance(array, jax.core.Tracer):
        array = np.asarray(array)
    if not jnp.issubdtype(array.dtype, np.integer):
        raise Misfit(f"{index!r} has an index of dtype {array.dtype}, which is not an integer.")
    if isinstance(array, np.ndarray):
        return np.asarray(array.astype(float).clip(-limit, limit), np.int32)
    if not np.can_cast(array.dtype, np.int32):
        array = array.clip(max(-limit, np.iinfo(array.dtype).min), limit)
    return array if array.dtype == np.int32 else array.astype(np.int32)


def _from_start(index: Index, array: Any, layout: Layout, axis: int, size: Size) -> Any:
    """Wraps negative indices around their axis."""
    is_traced = isinstance(array, jax.core.Tracer)
    if not is_traced and (array >= 0).all():
        return array
    if size is None:
        if is_traced:
            return array
        raise Misfit(counts_back(index))
    if layout.is_growing(axis):
        assert layout.length is not None
        return layout.length.wrap(array)
    if not is_traced and isinstance(size, int):
        return np.asarray(np.where(array < 0, array + size, array), np.int32)
    return lax.select(lax.lt(array, np.int32(0)), lax.add(array, as_index(size)), array)


def counts_back(index: Any) -> str:
    return (
        f"{index!r} counts back from the end of an append axis, whose length depends on data or is "
        "not known in time. Count from the start, or use mode='clobber' for the last execution."
    )


def _span(index: Index, s: Slice, layout: Layout, axis: int) -> AxisSlice:
    size = layout.shape[axis]
    if s == Slice():
        return WHOLE
    if axis >= len(layout.lanes) and not s.counts_back:
        start, step = s.start or 0, s.step or 1
        return AxisSlice(start, step, None if s.stop is None else len(range(start, s.stop, step)))
    if layout.is_growing(axis) or not isinstance(size, int):
        raise Misfit(counts_back(index))
    rows = range(size)[slice(*s)]
    return WHOLE if rows == range(size) else AxisSlice(rows.start, rows.step, len(rows))
