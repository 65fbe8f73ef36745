"""Reaps whose number of rows depends on data."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base import pytree
from .._interpreter import Lane, as_index
from .._jax import Aval
from .stores import RowFilter, put, zeros


@pytree
class Buffer:
    """What `capacity=n` reaps for an append site: its first `n` rows, and how many there were.

    The rows are the outermost append axis, flattened together with any further axes down to the
    last one that depends on data. It is a dataclass, and a pytree.

    >>> def halve(x):
    ...     step = lambda x: jh.sow(x // 2, "x", mode="append")
    ...     return jax.lax.while_loop(lambda x: x > 1, step, x)
    >>> buffer = jh.reap(halve, capacity=5)(8)["x"]
    >>> print(buffer.values, buffer.count, buffer.steps[:, 0])
    [4 2 1 0 0] 3 [ 0  1  2 -1 -1]

    Attributes:
        values: The site's pytree, with leaves `[*lanes, n, ...]`. Zeros past the end.
        count: int32 `[*lanes]`, the true number of rows. More than `n` means that some are missing.
        steps: int32 `[*lanes, n, k]`, each row's index on the `k` flattened axes. -1 past the end.
    """

    values: Any
    count: jax.Array
    steps: jax.Array


jax.export.register_pytree_node_serialization(
    Buffer,
    serialized_name="jaxharvest.Buffer",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def flattened_axes(append: Sequence[Any]) -> int:
    return max((axis + 1 for axis, size in enumerate(append) if size is None), default=1)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BufferStore:
    """The store that fills a `Buffer`. Its cell is (values, steps, executions so far, slot).

    Attributes:
        flat: How many append axes are flattened into rows.
        inner: The sizes of the other append axes.
        reverse: Whether rows may arrive out of index order. The first `capacity` in index order
            are then kept wherever there is room, and sorted at the end.
    """

    capacity: int
    flat: int
    inner: tuple[Any, ...]
    reverse: bool

    def empty(self, lanes: Sequence[Lane], avals: Sequence[Aval], varying: Any) -> Any:
        index = jax.core.ShapedArray((), np.int32)
        return (
            [zeros(lanes, (self.capacity, *self.inner), aval, varying) for aval in avals],
            zeros(lanes, (self.capacity, self.flat), index, varying) - 1,
            zeros(lanes, (), index, varying),
            zeros(lanes, (), index, varying),
        )

    def write(
        self, cell: Any, view: RowFilter, leaves: list[Any], pred: Any, steps: Sequence[Any]
    ) -> Any:
        values, kept, executions, slot = cell
        here = jnp.stack([as_index(i) for i in steps[: self.flat]])
        count, within = executions, as_index(0)
        if self.inner:
            count, within = jnp.divmod(executions, as_index(math.prod(self.inner)))
        if self.reverse and self.capacity:
            slot = jnp.where(within == 0, self._slot_for(here, kept, count), slot)
        else:
            slot = count
        hit = slot < self.capacity
        place = (slot, *steps[self.flat :])
        values = [put(v, place, x, hit) for v, x in zip(values, view(leaves, hit), strict=True)]
        return values, put(kept, (slot,), here, hit), executions + 1, slot

    def _slot_for(self, here: Any, kept: Any, count: Any) -> Any:
        """The next free slot, or else that of the latest row, if this one comes before it."""
        latest = jnp.ones(self.capacity, bool)
        for column in kept.T:
            latest &= column == jnp.where(latest, column, -1).max()
        slot = jnp.argmax(latest).astype(np.int32)
        earlier = False
        for mine, theirs in zip(here[::-1], kept[slot][::-1], strict=True):
            earlier = (mine < theirs) | ((mine == theirs) & earlier)
        return jnp.where(count < self.capacity, count, jnp.where(earlier, slot, self.capacity))

    def finish(self, cell: Any, lanes: int, rows: Any) -> tuple[list[Any], Any, Any]:
        """Returns the values, count and steps. `rows` is the count, if rows hold no execution."""
        values, steps, executions, _ = cell
        if 0 in self.inner:
            rows = jnp.asarray(as_index(rows))
            count = executions + rows.reshape(rows.shape + (1,) * (lanes - rows.ndim))
            index = jnp.arange(self.capacity, dtype=np.int32)[:, None]
            return values, count, jnp.where(index < count[..., None, None], index, steps)
        if self.reverse:
            sort = _in_index_order
            for _ in range(lanes):
                sort = jax.vmap(sort)
            values, steps = sort(values, steps)
        count = executions // as_index(math.prod(self.inner)) if self.inner else executions
        return values, count, steps


def _in_index_order(values: list[Any], steps: Any) -> tuple[list[Any], Any]:
    order = jnp.lexsort([*steps.T[::-1], steps[:, 0] < 0])
    return [v[order] for v in values], steps[order]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class GradientBufferStore:
    """Fills a second buffer, with the rows of a finished one. Its cell is (values, steps)."""

    def write(
        self, cell: Any, view: RowFilter, leaves: list[Any], pred: Any, steps: Sequence[Any]
    ) -> Any:
        values, kept = cell
        capacity, flat = kept.shape
        if not capacity:
            return cell
        same = (kept == jnp.stack([as_index(i) for i in steps[:flat]])[None]).all(1)
        place, hit = (jnp.argmax(same), *steps[flat:]), pred & same.any()
        return [put(v, place, x, hit) for v, x in zip(values, view(leaves, hit), strict=True)], kept
