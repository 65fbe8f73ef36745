"""Minima, maxima and the k largest values.

Values are compared as integer *keys*, which order them alike. A NaN has the highest key, so that it
is never dropped, and an element that does not count has the lowest.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._base import checked_size, pytree
from .._runtime import Misfit
from .statistic import Axes, BuiltIn, Dtype, Shape, Statistic, check_real, is_float

_FEW = 64  # Up to this k, inserting the new leaders one by one is quicker than sorting.


def minimum(name: str, *, axes: Axes, where: str | None = None) -> Statistic:
    """The least value.

    >>> least = {"least": jh.stats.minimum("h", axes=0)}
    >>> jh.accumulate(lambda x: jh.sow(x, "h"), [jnp.array([3, 1]), jnp.array([2])], least)
    {'least': Array(1, dtype=int32)}
    """
    return _Extreme(name, axes, where, is_least=True)


def maximum(name: str, *, axes: Axes, where: str | None = None) -> Statistic:
    """The greatest value.

    >>> most = {"most": jh.stats.maximum("h", axes=0)}
    >>> jh.accumulate(lambda x: jh.sow(x, "h"), [jnp.array([3, 1]), jnp.array([2])], most)
    {'most': Array(3, dtype=int32)}
    """
    return _Extreme(name, axes, where, is_least=False)


def top_k(name: str, k: int, *, axes: Axes, where: str | None = None) -> Statistic:
    """The `k` greatest values `[..., k]` in descending order, and their positions `[..., k, n]`.

    A position is the batch's number, and then the index on each of `axes`. Of equal values, the
    earlier position comes first. A NaN comes before any number.

    >>> best = {"best": jh.stats.top_k("h", 2, axes=0)}
    >>> batches = [jnp.array([1.0, 7.0]), jnp.array([9.0, 2.0, 3.0])]
    >>> values, positions = jh.accumulate(lambda x: jh.sow(x, "h"), batches, best)["best"]
    >>> values.tolist(), positions.tolist()
    ([9.0, 7.0], [[1, 0], [0, 1]])
    """
    return _TopK(name, axes, where, k=checked_size(k, "`k`"))


def _key_type(dtype: Any) -> Any:
    return np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)


def _keys(x: jax.Array) -> jax.Array:
    kind = _key_type(x.dtype)
    limits = np.iinfo(kind)
    if is_float(x.dtype):
        bits = lax.bitcast_convert_type(x.astype(f"f{kind.itemsize}"), kind)
        return jnp.where(jnp.isnan(x), limits.max, jnp.where(bits < 0, limits.min - bits, bits))
    return x.astype(kind) ^ limits.min if x.dtype == f"u{kind.itemsize}" else x.astype(kind)


def _values(keys: np.ndarray, dtype: Any) -> np.ndarray:
    lowest = np.iinfo(keys.dtype).min
    if is_float(dtype):
        bits = np.where(keys < 0, lowest - np.minimum(keys, -1), keys).astype(keys.dtype)
        return bits.view(f"f{keys.itemsize}").astype(dtype)
    return (keys ^ lowest if dtype == f"u{keys.itemsize}" else keys).astype(dtype)


def _marked(values: np.ndarray, found: np.ndarray, lack: str) -> jax.Array:
    """NaN where there is no value."""
    if found.all():
        return jnp.asarray(values)
    if not is_float(values.dtype):
        raise Misfit(f"{lack}, and {values.dtype} has no NaN to show it. Cast the site to floats.")
    return jnp.asarray(np.where(found, values, values.dtype.type(np.nan)))


class _Extreme(BuiltIn):
    """A minimum is the maximum of keys in reverse order, in which NaN is still the highest."""

    def _reversed(self, x: Any) -> Any:
        return x if not self.settings["is_least"] else -x if is_float(x.dtype) else ~x

    def start(self, shape: Shape, dtype: Any) -> Any:
        check_real(dtype)
        kind = _key_type(dtype)
        return np.full(shape, np.iinfo(kind).min, kind), np.zeros(shape, bool), Dtype(dtype)

    def update(self, state: Any, x: jax.Array, axes: Shape, where: jax.Array) -> Any:
        best, found, dtype = state
        keys = _keys(self._reversed(x)).max(axes, where=where, initial=np.iinfo(best.dtype).min)
        return jnp.maximum(best, keys), found | (where.any(axes) & bool(x.size)), dtype

    def finish(self, state: Any) -> jax.Array:
        best, found, dtype = state
        values = np.asarray(self._reversed(_values(best, dtype.dtype)))
        return _marked(values, found, "somewhere no element counts")


@pytree
class _Leaders:
    """The best so far, in order.

    Attributes:
        keys: `[..., k]`.
        batches: The number of the batch that each is from, or -1 if there is none yet.
        indices: For each pooled axis, their index on it. It is empty before the first batch.
        seen: How many batches there have been.
    """

    keys: Any
    batches: Any
    indices: list[Any]
    seen: Any
    dtype: Dtype


class _TopK(BuiltIn):
    def start(self, shape: Shape, dtype: Any) -> _Leaders:
        check_real(dtype)
        shape, kind = (*shape, self.settings["k"]), _key_type(dtype)
        keys, none = np.full(shape, np.iinfo(kind).min, kind), np.full(shape, -1, np.int32)
        return _Leaders(keys, none, [none] * len(self.axes or ()), np.int32(0), Dtype(dtype))

    def update(self, state: _Leaders, x: jax.Array, axes: Shape, where: jax.Array) -> _Leaders:
        indices = state.indices or [state.batches] * len(axes)
        columns = [state.keys, state.batches, *indices]
        if x.size:
            # The axes are [before, pooled, after], which for most sites moves no data.
            first = min(axes, default=0)
            order = (*range(first), *axes, *(a for a in range(first, x.ndim) if a not in axes))
            pooled = [x.shape[axis] for axis in axes]
            shape = (math.prod(x.shape[:first]), math.prod(pooled), -1)
            x, where = (
                jnp.broadcast_to(a, x.shape).transpose(order).reshape(shape) for a in (x, where)
            )
            keys = jnp.where(where, _keys(x), np.iinfo(state.keys.dtype).min)

            def labels(rows: jax.Array) -> list[Any]:
                places = jnp.unravel_index(rows, pooled) if axes else ()
                return [i.astype(np.int32) for i in (jnp.full_like(rows, state.seen), *places)]

            k = state.keys.shape[-1]
            old = [c.reshape(shape[0], -1, k).swapaxes(1, 2) for c in columns]
            if k <= _FEW and is_float(x.dtype):
                new = _inserted(old, keys, labels)
            else:
                new = _sorted(old, keys, labels, where)
            columns = [c.swapaxes(1, 2).reshape(state.keys.shape) for c in new]
        return _Leaders(columns[0], columns[1], columns[2:], state.seen + 1, state.dtype)

    def finish(self, state: _Leaders) -> tuple[jax.Array, jax.Array]:
        values = _values(state.keys, state.dtype.dtype)
        positions = jnp.asarray(np.stack([state.batches, *state.indices], -1))
        return _marked(values, state.batches >= 0, "somewhere fewer than `k` count"), positions


def _sorted(columns: list[Any], keys: jax.Array, labels: Any, where: jax.Array) -> list[Any]:
    """The leaders `[before, k, after]` among the old ones and the new `keys`."""
    rows = lax.broadcasted_iota(np.int32, keys.shape, 1)
    both = [jnp.concatenate(pair, 1) for pair in zip(columns, [keys, *labels(rows)], strict=True)]
    is_none = jnp.concatenate([columns[1] < 0, ~where], 1)  # An integer may have the lowest key.
    _, reversed_keys, *others = lax.sort([is_none, ~both[0], *both[1:]], 1, num_keys=2)
    return [column[:, : columns[0].shape[1]] for column in (~reversed_keys, *others)]


def _inserted(columns: list[Any], keys: jax.Array, labels: Any) -> list[Any]:
    """The same for floats. After the first batches few are new leaders, so this takes only those.

    It splits the rows into groups, and keeps the best key that is left in each. A round then reads
    one group and not the whole batch.
    """
    before, count, after = keys.shape
    lowest, size = np.iinfo(keys.dtype).min, 1 << (math.isqrt(count).bit_length() - 1)
    padded = jnp.pad(keys, [(0, 0), (0, -count % size), (0, 0)], constant_values=lowest)
    groups = padded.reshape(before, -1, size, after)

    def first(is_wanted: jax.Array) -> jax.Array:
        places = lax.broadcasted_iota(np.int32, is_wanted.shape, 1)
        return jnp.where(is_wanted, places, is_wanted.shape[1] - 1).min(1, keepdims=True)

    def insert_best(carry: Any) -> Any:
        columns, tops, last_key, last_row = carry
        best = tops.max(1, keepdims=True)
        group = first(tops == best)
        members = jnp.take_along_axis(groups, group[:, :, None], 1, mode="promise_in_bounds")[:, 0]
        rows = group * size + jnp.arange(size, dtype=np.int32)[:, None]
        # Elements are taken by falling key and then by rising row.
        row = group * size + first((members == best) & ((best < last_key) | (rows > last_row)))
        is_left = (members < best) | ((members == best) & (rows > row))
        top = jnp.where(is_left, members, lowest).max(1, keepdims=True)
        tops = jnp.where(jnp.arange(tops.shape[1])[:, None] == group, top, tops)
        stays = columns[0] >= best
        is_next = jnp.concatenate([jnp.ones_like(stays[:, :1]), stays[:, :-1]], 1)
        columns = [
            jnp.where(stays, old, jnp.where(is_next, new, jnp.roll(old, 1, 1)))
            for old, new in zip(columns, [best, *labels(row)], strict=True)
        ]
        return columns, tops, best, row

    none = jnp.full((before, 1, after), -1, np.int32)
    start = columns, groups.max(2), jnp.full(none.shape, np.iinfo(keys.dtype).max, keys.dtype), none
    return lax.while_loop(lambda c: (c[1] > c[0][0][:, -1:]).any(), insert_best, start)[0]
