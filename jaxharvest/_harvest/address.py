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

from .. import _compat
from .._interpreter.extent import Size
from .._interpreter.frame import as_index
from .._interpreter.meshes import any_sharding, spec_of
from .at import Index, Slice, Slot
from .site import Layout, Misfit


class Span(NamedTuple):
    """A slice of a leading axis. `length` is None if it runs to the end of an append axis."""

    start: int = 0
    step: int = 1
    length: int | None = None

    def taken(self, size: Size) -> Size:
        """How many of the first `size` rows it takes."""
        if self == WHOLE:
            return size
        taken = jax.core.max_dim(0, -((self.start - size) // self.step))
        return taken if self.length is None else jax.core.min_dim(taken, self.length)

    def locate(self, row: Any) -> tuple[Any, Any]:
        """Whether it takes a row, and the row's position in it."""
        if self == WHOLE:
            return True, row
        position, rest = (
            divmod(row - self.start, self.step) if self.step != 1 else (row - self.start, 0)
        )
        before_end = True if self.length is None else position < self.length
        return every([rest == 0, position >= 0, before_end]), position


WHOLE = Span()


class Block(NamedTuple):
    """An axis of the block. Every other axis of a result is named by the axis that it slices."""

    axis: int


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Address:
    """An index, resolved against the rank of one leaf.

    Attributes:
        arrays: The integer or index array of each axis that has one. None is negative if in range.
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
    spans: tuple[Span | None, ...] = _static()
    slices: tuple[Slice | None, ...] = _static()
    shape: tuple[Size, ...] = _static()
    lanes: int = _static()
    dims: tuple[int | Block, ...] = _static()
    block: tuple[int, ...] = _static()
    owned: tuple[bool, ...] = _static()
    traced: frozenset[int] = _static()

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

        return x if self._takes_all() else any_sharding(self._read, spec, x, part)

    def _takes_all(self) -> bool:
        return all(s == Slice() for s in self.slices)

    def _read(self, x: Any, part: dict[int, Any]) -> Any:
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
            new
            if self._takes_all()
            else any_sharding(self._write, lambda: spec_of(x), x, part, new)
        )

    def _write(self, x: Any, part: dict[int, Any], new: Any) -> Any:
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

    def check(self, index: Index, layout: Layout, site: str) -> None:
        """Raises if a known index is out of range, and has `checkify` report a traced one."""
        sizes = (*layout.shape, *self.shape)
        for axis, array in self.arrays.items():
            size = None if layout.is_growing(axis) else sizes[axis]
            known = _is_checked(array, size)
            if not known and not layout.complete:
                continue
            message = (
                f"{index!r} is out of range on axis {axis} of the reaped shape "
                f"{layout.describe(self.shape)}."
            )
            size = np.iinfo(np.int32).max if size is None else size
            if not known:
                _compat.check_range_under_checkify(array, as_index(size), f"{site}: {message}")
            elif array.size and not 0 <= array.min() <= array.max() < size:
                raise Misfit(message)


def _is_checked(array: Any, size: Size) -> bool:
    """Whether an index can be compared with its axis's size before the program runs."""
    return isinstance(array, np.ndarray) and (size is None or isinstance(size, int))


def resolve(index: Index, layout: Layout, shape: tuple[Size, ...]) -> Address:
    """Checks an index against a reaped shape, as far as that is known."""
    lanes, leading = len(layout.lanes), len(layout.shape)
    sizes = (*layout.shape, *shape)
    items = list(index.items)
    spare = len(sizes) - len(items) + items.count(...)
    if spare < 0:
        raise Misfit(
            f"{index!r} has {len(sizes) - spare} indices, but the reaped shape "
            f"{layout.describe(shape)} has only {len(sizes)} axes."
        )
    gap = items.index(...) if ... in items else len(items)
    items[gap : gap + 1] = [Slice()] * spare

    arrays = {}
    indexed = [axis for axis, item in enumerate(items) if isinstance(item, Slot)]
    for axis, array in zip(indexed, index.arrays, strict=True):
        mask = items[axis].size
        if None not in (mask, sizes[axis]) and mask != sizes[axis] and not layout.is_growing(axis):
            raise Misfit(
                f"a mask of size {mask} does not fit axis {axis} of the reaped shape "
                f"{layout.describe(shape)}."
            )
        arrays[axis] = _index_array(index, array, None if lanes <= axis < leading else sizes[axis])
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
    spans = [
        s and (_lane_span(s, sizes[axis]) if axis < lanes else _append_span(index, s))
        for axis, s in enumerate(slices[:leading])
    ]
    return Address(
        arrays,
        tuple(spans),
        tuple(slices[leading:]),
        shape,
        lanes,
        tuple(dims),
        block,
        tuple(map(owned, range(len(block)))),
        frozenset(axis for axis, array in arrays.items() if not _is_checked(array, sizes[axis])),
    )


def _index_array(index: Index, array: Any, size: Size) -> Any:
    """Wraps negative indices around `size`. An append axis has none to wrap around."""
    if not isinstance(array, jax.core.Tracer):
        array = np.asarray(array)
    if not jnp.issubdtype(array.dtype, np.integer):
        raise Misfit(f"{index!r} has an index of dtype {array.dtype}, which is not an integer.")
    limit = np.iinfo(np.int32).max - 1
    if isinstance(array, np.ndarray):
        if size is None and (array < 0).any():
            raise Misfit(_negative(index))
        array = np.asarray(array.astype(float).clip(-limit, limit), np.int32)
    elif not np.can_cast(array.dtype, np.int32):
        array = array.clip(max(-limit, np.iinfo(array.dtype).min), limit)
    array = array if array.dtype == np.int32 else array.astype(np.int32)
    if size is None or (isinstance(array, np.ndarray) and (array >= 0).all()):
        return array
    if isinstance(array, np.ndarray) and isinstance(size, int):
        return np.asarray(np.where(array < 0, array + size, array), np.int32)
    return jnp.where(array < 0, jnp.asarray(array) + size, array).astype(np.int32)


def _negative(index: Index) -> str:
    return (
        f"{index!r} counts back from the end of an append axis, whose length is not known while "
        "the program runs. Count from the start, or use mode='clobber' for the last execution."
    )


def _append_span(index: Index, s: Slice) -> Span:
    if any(bound is not None and bound < 0 for bound in s):
        raise Misfit(_negative(index))
    start, step = s.start or 0, s.step or 1
    return Span(start, step, None if s.stop is None else len(range(start, s.stop, step)))


def _lane_span(s: Slice, size: Size) -> Span:
    if s == Slice():
        return WHOLE
    rows = range(size)[slice(*s)]
    return WHOLE if rows == range(size) else Span(rows.start, rows.step, len(rows))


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


def clip(i: Any, size: Size) -> Any:
    if isinstance(i, jax.Array) or not isinstance(size, int):
        return jnp.clip(i, 0, size - 1)
    return np.clip(i, 0, max(size - 1, 0))
