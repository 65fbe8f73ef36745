"""Parts of arrays. A part lists some indices for each axis, and holds all their combinations.

The part of `x[:, -1, t]` in an array of shape (4, 15, 100) is `(range(4), (14,), (Traced(t),))`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ..._jax import Aval

# The most indices that are listed one by one. A range may be of any length.
MOST_LISTED = 1 << 14
LARGEST_INDEX = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True, slots=True)
class Traced:
    """The index `scale * clip(var.ravel()[at], 0, limit) + offset`, known only at run time."""

    var: Any
    at: int
    limit: int = LARGEST_INDEX
    scale: int = 1
    offset: int = 0

    def __add__(self, n: int) -> "Traced":
        return Traced(self.var, self.at, self.limit, self.scale, self.offset + n)

    def __mul__(self, n: int) -> "Traced":
        return Traced(self.var, self.at, self.limit, self.scale * n, self.offset * n)

    __radd__ = __add__


@dataclasses.dataclass(frozen=True, slots=True)
class PerRow:
    """The index that is `indices[i]` in row `i` of another axis, of which the part holds all.

    That is how `x[arange(4), last_positions]` needs 4 vectors, and not 4 in each of 4 rows.
    """

    axis: int
    # Left out of the hash, which is taken once for each row.
    indices: "Indices" = dataclasses.field(hash=False)

    def __add__(self, n: int) -> "PerRow":
        return PerRow(self.axis, compact(affine(self.indices, 1, n))) if n else self

    def __mul__(self, n: int) -> "PerRow":
        return PerRow(self.axis, compact(affine(self.indices, n, 0)))


# A range, or a tuple of `int`, `Traced` and `PerRow`.
Indices = Sequence[Any]
Part = tuple[Indices, ...]
# The part of a value that is read. None if nothing reads it.
Need = Part | None


def is_plain(aval: Aval) -> bool:
    """Whether it is an array that can be indexed and joined with no further care."""
    return type(aval) is jax.core.ShapedArray and _is_plain(aval, jax.enable_x64.value)


@functools.lru_cache(maxsize=1024)
def _is_plain(aval: Aval, _x64: bool) -> bool:
    return (
        all(type(n) is int and n < LARGEST_INDEX for n in aval.shape)
        and not (aval.sharding.mesh.explicit_axes or aval.sharding.mesh.manual_axes)
        and aval.memory_space == jax.memory.Space.Device
        and aval.dtype != jax.float0
        and not is_locally_wide(aval)
    )


def is_locally_wide(aval: Aval) -> bool:
    """Whether it has 64 bits only because of a block under `jax.enable_x64`."""
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype != jax.dtypes.canonicalize_dtype(dtype)


def whole(aval: Aval) -> Part:
    """All of a value. One that is not plain counts as having no axes, so it is never divided."""
    return tuple(map(range, aval.shape)) if is_plain(aval) else ()


def shape_of(part: Part) -> tuple[int, ...]:
    return tuple(map(len, part))


def size_of(part: Need) -> int:
    return 0 if part is None else math.prod(shape_of(part))


def is_static(indices: Indices) -> bool:
    return type(indices) is range or all(type(i) is int for i in indices)


def sources(indices: Indices) -> list[Any]:
    """The variables that hold the traced ones among some indices."""
    listed = () if type(indices) is range else _in_any_row(indices)
    return list(dict.fromkeys(i.var for i in listed if type(i) is Traced))


def _in_any_row(indices: Indices) -> Indices:
    return tuple(j for i in indices for j in (i.indices if type(i) is PerRow else [i]))


def _row_axes(indices: Indices) -> set[int]:
    return set() if type(indices) is range else {i.axis for i in indices if type(i) is PerRow}


def flattened(part: Any, aval: Aval, keep: Callable[[int, int], bool] = lambda *_: False) -> Any:
    """Needs in every row what any row needs, unless `keep(axis, axis of the rows)`."""
    return part and tuple(
        some
        if all(keep(axis, rows) for rows in _row_axes(some))
        else _union([_in_any_row(some)], range(aval.shape[axis]))
        for axis, some in enumerate(part)
    )


def renumbered(part: Part, axes: Sequence[int | None]) -> Part:
    """Mends the references to other axes in a part whose axis `i` was `axes[i]`."""
    return tuple(
        tuple(PerRow(axes.index(i.axis), i.indices) if type(i) is PerRow else i for i in some)
        if _row_axes(some)
        else some
        for some in part
    )


def with_axis(part: Part, axis: int, *indices: Indices) -> Part:
    """Replaces one axis of a part with any number of axes."""
    return (*part[:axis], *indices, *part[axis + 1 :])


def affine(indices: Indices, scale: int, offset: Any) -> Indices:
    """`scale * indices + offset`."""
    if type(indices) is range and type(offset) is int:
        start, stop = (i * scale + offset for i in (indices.start, indices.stop))
        return range(start, stop, indices.step * scale)
    return tuple(i * scale + offset for i in indices)


def clipped(start: Any, limit: int) -> Any:
    """`clip(start, 0, limit)`, for an element of an array of indices."""
    if type(start) is Traced:
        return Traced(start.var, start.at, limit) if limit else 0
    return min(max(int(start), 0), limit)


def compact(indices: Iterable[Any]) -> Indices:
    """The same indices in the same order, as a range if they are one."""
    listed = tuple(indices)
    if not listed or not is_static(listed):
        return listed
    step = listed[1] - listed[0] if len(listed) > 1 else 1
    spaced = range(listed[0], listed[0] + step * len(listed), step) if step else ()
    return spaced if tuple(spaced) == listed else listed


def join(parts: Iterable[Need], everything: Part) -> Need:
    """The part that is worth computing for several readers, out of `everything`."""
    read = [part for part in parts if part is not None]
    if everything in read:
        return everything
    return tuple(map(_union, zip(*read, strict=True), everything)) if read else None


def _union(several: Iterable[Indices], axis: Indices) -> Indices:
    """Static indices come first, in order. Those of one traced window are consecutive.

    More than half of an axis counts as all of it: to copy it would cost about what is saved.
    """
    distinct = list(dict.fromkeys(several))
    if any(2 * len(indices) > len(axis) and type(indices) is range for indices in distinct):
        return axis
    if len(distinct) == 1 and type(only := distinct[0]) is range:
        return only if only.step > 0 else only[::-1]
    if any(len(indices) > MOST_LISTED for indices in distinct):
        return axis
    static: set[int] = set()
    windows: dict[Any, set[int]] = {}
    for i in (i for indices in distinct for i in indices):
        if type(i) is Traced:
            windows.setdefault(i + -i.offset, set()).add(i.offset)
        elif type(i) is PerRow:
            windows[i] = {0}
        else:
            static.add(i)
    traced = [start + offset for start, offsets in windows.items() for offset in sorted(offsets)]
    union = compact([*sorted(static), *traced])
    return union if 2 * len(union) <= len(axis) else axis
