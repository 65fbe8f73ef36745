"""Splits a NumPy index of a reaped array into which executions, and what part of each.

The reaped array has *leading* axes (lanes, then append axes) and then the value's own. Indexing
it gives a result with one axis for each slice, and the *block*: the broadcast shape of the index
arrays. A block axis along which a leading index array runs is *owned*; each position on the
owned axes is one *entry*, which names its executions and its own part of them.

Index arrays are NumPy arrays while they are known, and JAX tracers otherwise.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._base import pytree
from ..._interpreter import Check, Size, any_sharding, as_index, spec_of
from ..._runtime import Layout, Misfit
from .at import Index, Slice
from .lookup import Lookup, most_alike


class AxisSlice(NamedTuple):
    """A slice of a leading axis. `length` is None if it runs to the end of an append axis."""

    start: int = 0
    step: int = 1
    length: int | None = None

    def taken(self, size: Size) -> Size:
        """How many of the first `size` rows it takes."""
        if self == WHOLE:
            return size
        if self.step < 0:
            return sum(self.start + self.step * i < size for i in range(self.length or 0))
        taken = jax.core.max_dim(0, -((self.start - size) // self.step))
        return taken if self.length is None else jax.core.min_dim(taken, self.length)

    def of(self, x: Any, axis: int) -> Any:
        """Slices an axis of known size."""
        if self == WHOLE:
            return x
        return jnp.take(x, self.start + self.step * np.arange(self.length or 0), axis)

    def locate(self, row: Any) -> tuple[Any, Any]:
        """Whether it takes a row, and the row's position in it."""
        if self == WHOLE:
            return True, row
        position, rest = (
            divmod(row - self.start, self.step) if self.step != 1 else (row - self.start, 0)
        )
        before_end = True if self.length is None else position < self.length
        return every([rest == 0, position >= 0, before_end]), position


WHOLE = AxisSlice()
_MANY = 64  # Up to this many entries or rows, comparing all costs less than a search.


class Block(NamedTuple):
    """An axis of the block. Every other axis of a result is named by the axis that it slices."""

    axis: int


@pytree
class Address:
    """An index, resolved against the rank of one leaf.

    Attributes:
        arrays: The integer or index array of each axis that has one. None is negative if in range.
        lookup: Finds the entries that name an execution, if comparing all would be slow.
        spans: The slice of each leading axis, or None.
        slices: The slice of each of the value's axes, or None.
        shape: The value's shape.
        lanes: How many of the leading axes are lanes.
        dims: The axes of the result, in NumPy's order.
        block: The block's shape.
        owned: Which of its axes are owned.
        traced: The axes whose indices are traced, and so may be out of range.
    """

    arrays: dict[int, Any]
    lookup: Lookup | None
    spans: tuple[AxisSlice | None, ...] = jax.tree.static()
    slices: tuple[Slice | None, ...] = jax.tree.static()
    shape: tuple[Size, ...] = jax.tree.static()
    lanes: int = jax.tree.static()
    dims: tuple[int | Block, ...] = jax.tree.static()
    block: tuple[int, ...] = jax.tree.static()
    owned: tuple[bool, ...] = jax.tree.static()
    traced: frozenset[int] = jax.tree.static()

    @property
    def leading(self) -> int:
        return len(self.spans)

    @property
    def entries(self) -> int:
        return math.prod(self.owned_shape)

    @property
    def owned_shape(self) -> tuple[int, ...]:
        return tuple(n for n, owned in zip(self.block, self.owned, strict=True) if owned)

    @property
    def paired(self) -> bool:
        """Whether entries differ in which part of an execution they take."""
        return any(
            owned and n != 1
            for axis in self.value_axes
            for n, owned in zip(self._padded(axis).shape, self.owned, strict=True)
        )

    @property
    def value_axes(self) -> list[int]:
        """The value's axes that have an integer or an index array."""
        return [axis for axis in sorted(self.arrays) if axis >= self.leading]

    def is_leading(self, dim: int | Block) -> bool:
        return self.owned[dim.axis] if isinstance(dim, Block) else dim < self.leading

    def restricts(self, axis: int) -> bool:
        return self.spans[axis] != WHOLE

    def result_shape(self, layout: Layout) -> list[Size]:
        """With None for an axis whose size is not known, or not yet."""

        def size(dim: int | Block) -> Size:
            if isinstance(dim, Block):
                return self.block[dim.axis]
            if dim >= self.leading:
                return _slice_length(
                    self.slices[dim - self.leading], self.shape[dim - self.leading]
                )
            span = self.spans[dim]
            assert span is not None
            if dim < self.lanes:
                return layout.shape[dim] if span == WHOLE else span.length
            if layout.shape[dim] is None:
                return span.length
            return None if layout.is_growing(dim) else span.taken(layout.shape[dim])

        return [size(dim) for dim in self.dims]

    # Which executions.

    def locate(self, position: Sequence[Any], start: int = 0) -> tuple[Any, dict[int, Any]]:
        """Whether the slices take an execution, and its place in each. Axes count from `start`."""
        found = {
            axis: span.locate(i)
            for axis, i in enumerate(position, start)
            if (span := self.spans[axis]) is not None
        }
        return every(hit for hit, _ in found.values()), {axis: p for axis, (_, p) in found.items()}

    def hits(self, position: Sequence[Any], start: int = 0) -> Any:
        """Which entries name an execution: a scalar if they all agree."""
        return every(
            self.per_entry(axis) == i
            for axis, i in enumerate(position, start)
            if axis in self.arrays
        )

    def per_entry(self, axis: int) -> Any:
        """An axis's index for each entry: `[entries, *the block's other axes]`, or a scalar."""
        array = self.arrays[axis]
        if not array.ndim:
            return array
        order = sorted(range(len(self.block)), key=lambda i: not self.owned[i])
        array = self._padded(axis).transpose(order)
        others = (
            () if axis < self.leading else tuple(self.block[i] for i in order[sum(self.owned) :])
        )
        if axis < self.leading:
            array = array.reshape(array.shape[: sum(self.owned)])
        return broadcast(array, self.owned_shape + others).reshape(self.entries, *others)

    def over_block(self, axis: int) -> Any:
        """An axis's index for each element of the block, flattened."""
        return broadcast(self.arrays[axis], self.block).reshape(math.prod(self.block))

    def _padded(self, axis: int) -> Any:
        array = self.arrays[axis]
        return array.reshape((1,) * (len(self.block) - array.ndim) + array.shape)

    # A few of many entries.

    def searchable(self, layout: Layout, only_first: bool = False) -> "Address":
        """Adds a lookup if the index is long. With `only_first`, one entry of a row will do."""
        axes = [a for a in range(self.lanes, self.leading) if np.size(self.arrays.get(a, 0)) > 1]
        is_plain = sorted(self.owned, reverse=True) == list(self.owned) and not (
            jax.sharding.get_abstract_mesh().explicit_axes
        )
        if self.entries <= _MANY or not axes or not is_plain:
            return self
        axis = max(axes, key=lambda a: n if isinstance(n := layout.shape[a], int) else math.inf)
        length = layout.shape[axis] if isinstance(layout.shape[axis], int) else self.entries
        rows = self.per_entry(axis)
        most = 1 if only_first and len(axes) == 1 else most_alike(rows)
        width = max(most or 2 * self.entries // max(length, 1), 2)
        if width * _MANY > 2 * self.entries:  # Few rows share the entries.
            return self
        return dataclasses.replace(self, lookup=Lookup.of(rows, axis, width, most))

    def searches(self, position: Sequence[Any]) -> bool:
        """Whether to use the lookup. NumPy is quicker, if it knows the row and the entries."""
        lookup = self.lookup
        return lookup is not None and any(
            isinstance(x, jax.Array) for x in (lookup.rows, position[lookup.axis])
        )

    def flattened(self) -> "Address":
        """This address, with its owned axes merged into the first axis of the block."""
        owned = sum(self.owned)
        block = (self.entries, *self.block[owned:])
        first = next(i for i, dim in enumerate(self.dims) if isinstance(dim, Block))
        dims = (*self.dims[:first], *map(Block, range(len(block))))
        return dataclasses.replace(
            self,
            arrays={
                axis: merge_axes(self._padded(axis), 0, self.owned_shape) if array.ndim else array
                for axis, array in self.arrays.items()
            },
            lookup=None,
            dims=dims + self.dims[first + len(self.block) :],
            block=block,
            owned=(True, *self.owned[owned:]),
        )

    def only(self, entries: Any) -> "Address":
        """Some entries of a flattened address. Those past the last name no execution."""
        arrays = {
            axis: jnp.take(array, entries, 0, fill_value=-1 if axis < self.leading else 0)
            if array.ndim and len(array) > 1
            else array
            for axis, array in self.arrays.items()
        }
        return dataclasses.replace(self, arrays=arrays, block=(len(entries), *self.block[1:]))

    # What part of each.

    def shared_part(self) -> dict[int, Any]:
        """The index arrays of the value's axes, when every entry has the same."""
        if not self.block:
            return {axis: self.arrays[axis] for axis in self.value_axes}
        free = tuple(n for n, owned in zip(self.block, self.owned, strict=True) if not owned)
        owned = tuple(i for i, owned in enumerate(self.owned) if owned)
        return {
            axis: broadcast(self._padded(axis).squeeze(owned), free) for axis in self.value_axes
        }

    def entry_parts(self) -> dict[int, Any]:
        """The index arrays of the value's axes, with a first axis over the entries."""
        free = tuple(n for n, owned in zip(self.block, self.owned, strict=True) if not owned)
        shape = (self.entries, *free)
        return {axis: broadcast(self.per_entry(axis), shape) for axis in self.value_axes}

    def in_range(self, part: dict[int, Any]) -> Any:
        doubtful = ((i, self.shape[a - self.leading]) for a, i in part.items() if a in self.traced)
        return every((i >= 0) & (i < size) for i, size in doubtful)

    def clipped(self, part: dict[int, Any]) -> dict[int, Any]:
        return {
            axis: clip(i, self.shape[axis - self.leading]) if axis in self.traced else i
            for axis, i in part.items()
        }

    def read(self, x: Any, part: dict[int, Any]) -> Any:
        """One entry's part of an execution, in the result's order. Zeros where out of range."""

        def spec() -> list[Any]:
            whole: dict[Any, Any] = {
                axis: axes
                for axis, (axes, s) in enumerate(
                    zip(spec_of(x), self.slices, strict=True), self.leading
                )
                if s == Slice()
            }
            return [whole.get(dim) for dim in self.dims if not self.is_leading(dim)]

        return x if self.takes_all() else any_sharding(self._read, spec, x, part)

    def takes_all(self) -> bool:
        """Whether each execution that it names is taken whole."""
        return all(s == Slice() for s in self.slices)

    def _corner(self, part: dict[int, Any]) -> list[Any] | None:
        """Where a part starts, if `dynamic_slice` can take it. A gather is slower to trace."""
        is_box = all(s in (None, Slice()) for s in self.slices) and self.traced.isdisjoint(part)
        if not is_box or any(map(np.ndim, part.values())) or _jax.maps_explicit_axis():
            return None
        return [part.get(axis, np.int32(0)) for axis, _ in enumerate(self.slices, self.leading)]

    def _read(self, x: Any, part: dict[int, Any]) -> Any:
        if corner := self._corner(part):
            sizes = [n if s else 1 for n, s in zip(x.shape, self.slices, strict=True)]
            box = lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)
            return lax.squeeze(box, [axis - self.leading for axis in part])
        taken = x.at[self.value_index(self.clipped(part))].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        natural, wanted = self._free_axes()
        ok = self.in_range(part)
        if not is_known(ok, True):
            if natural:
                others = [axis for axis in range(taken.ndim) if axis not in natural]
                ok = jnp.expand_dims(ok, others)
            taken = jnp.where(ok, taken, jnp.zeros_like(taken))
        return jnp.moveaxis(taken, natural, wanted) if natural != wanted else taken

    def write(self, x: Any, part: dict[int, Any], new: Any) -> Any:
        """The reverse of `read`."""
        return (
            new if self.takes_all() else any_sharding(self._write, lambda: spec_of(x), x, part, new)
        )

    def _write(self, x: Any, part: dict[int, Any], new: Any) -> Any:
        if corner := self._corner(part):
            box = lax.expand_dims(new, [axis - self.leading for axis in part])
            return lax.dynamic_update_slice(x, box, corner, allow_negative_indices=False)
        natural, wanted = self._free_axes()
        new = jnp.moveaxis(new, wanted, natural) if natural != wanted else new
        return x.at[self.value_index(part)].set(new, mode="drop", wrap_negative_indices=False)

    def value_index(self, part: dict[int, Any]) -> tuple[Any, ...]:
        def item(axis: int, s: Slice | None) -> Any:
            if s is not None:
                return slice(*s)
            i = part.get(axis, slice(None))
            return int(i) if isinstance(i, np.ndarray | np.generic) and not i.ndim else i

        return tuple(item(axis, s) for axis, s in enumerate(self.slices, self.leading))

    def _free_axes(self) -> tuple[list[int], list[int]]:
        """Where the block's other axes are in `x[value_index]`, and where the result has them."""
        dims = [dim for dim in self.dims if not self.is_leading(dim)]
        wanted = [i for i, dim in enumerate(dims) if isinstance(dim, Block)]
        axes = self.value_axes
        start = axes[0] - self.leading if axes and axes[-1] - axes[0] < len(axes) else 0
        return list(range(start, start + len(wanted))), wanted

    # Checks.

    def check_known(self, index: Index, layout: Layout) -> None:
        """Raises if an index that is not traced is out of range."""
        for axis, array in self.arrays.items():
            size = self._size(axis, layout)
            if axis not in self.traced and not is_within(array, size):
                raise Misfit(self._out_of_range(index, layout, axis))

    def check_traced(
        self, index: Index, layout: Layout, site: str, drops: bool = False
    ) -> dict[int, Check]:
        """Which elements of each traced index are in range, as far as the layout shows.

        Even one that `drops` cannot count from the end of an axis that depends on data.
        """
        checks = {}
        for axis in sorted(self.traced):
            if drops and (axis >= self.leading or layout.shape[axis] is not None):
                continue
            array, size = self.arrays[axis], self._size(axis, layout)
            if axis == self.lanes and layout.length and not layout.length.read_early:
                size = None  # Wrapping has made it negative if it is too large.
            ok = self._not_negative[axis]
            ok = ok if size is None else lax.bitwise_and(ok, lax.lt(array, as_index(size)))
            checks[axis] = Check(ok, f"{site}: {self._out_of_range(index, layout, axis)}")
        return checks

    def check_not_empty(self, index: Index, layout: Layout, cure: str) -> None:
        """Raises if it takes nothing of an axis that has something."""
        sizes = (*layout.shape, *self.shape)
        has_rows = all(sizes[axis] != 0 for axis in self.arrays)
        for dim, size in zip(self.dims, self.result_shape(layout), strict=True):
            if size == 0 and (has_rows if isinstance(dim, Block) else sizes[dim] != 0):
                raise Misfit(
                    f"{index!r} selects nothing of the reaped shape "
                    f"{layout.describe(self.shape)}. Pass {cure} if that is as you mean it."
                )

    @functools.cached_property
    def _not_negative(self) -> dict[int, Any]:
        return {axis: lax.ge(self.arrays[axis], np.int32(0)) for axis in self.traced}

    def _size(self, axis: int, layout: Layout) -> Size:
        return None if layout.is_growing(axis) else (*layout.shape, *self.shape)[axis]

    def _out_of_range(self, index: Index, layout: Layout, axis: int) -> str:
        is_open = axis < self.leading and layout.shape[axis] is None
        cure = _DEPENDS_ON_DATA if is_open else 'An edit with mode="drop" skips such indices.'
        return (
            f"{index!r} is out of range on axis {axis} of the reaped shape "
            f"{layout.describe(self.shape)}. {cure}"
        )


_DEPENDS_ON_DATA = (
    "The length of that axis depends on data. Count from the start, or use mode='clobber' for the "
    "last execution."
)


def is_within(array: Any, size: Size) -> bool:
    return not array.size or (array.min() >= 0 and (size is None or array.max() < size))


def _slice_length(s: Slice | None, size: Size) -> Size:
    assert s is not None
    if isinstance(size, int):
        return len(range(size)[slice(*s)])
    return jax.eval_shape(lambda: jnp.zeros(size)[slice(*s)]).shape[0]


# Arithmetic that stays in NumPy while it can.


def every(conditions: Iterable[Any]) -> Any:
    unknown = [c for c in conditions if not is_known(c, True)]
    return functools.reduce(operator.and_, unknown) if unknown else True


def is_known(condition: Any, to_be: bool) -> bool:
    """Whether a condition is known, without running anything, to be `to_be` everywhere."""
    return not isinstance(condition, jax.Array) and bool(np.all(np.equal(condition, to_be)))


def broadcast(x: Any, shape: tuple[int, ...]) -> Any:
    return (jnp if isinstance(x, jax.Array) else np).broadcast_to(x, shape)


def merge_axes(x: Any, first: int, shape: tuple[int, ...]) -> Any:
    """Makes one axis of those from `first` on that broadcast to `shape`. Size 1 stays size 1."""
    before, own, after = np.split(np.array(x.shape, object), [first, first + len(shape)])
    if all(own == 1):
        return x.reshape(*before, 1, *after)
    return broadcast(x, (*before, *shape, *after)).reshape(*before, math.prod(shape), *after)


def clip(i: Any, size: Size) -> Any:
    if isinstance(i, jax.Array) or not isinstance(size, int):
        return jnp.clip(i, 0, size - 1)
    return np.clip(i, 0, max(size - 1, 0))
