"""Minima, maxima and the k largest values.

Values are compared as integer *keys*, which order them alike. A NaN has the highest key, so that it
is never dropped, and an element that does not count has the lowest.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._base import checked_size, pytree
from .._runtime import Misfit
from .statistic import Axes, BuiltIn, Dtype, Shape, Statistic, check_real, is_float

_FEW = 64  # Up to this k, finding the new leaders one by one is quicker than sorting.
_TILE = 256  # How many lists of leaders a CPU works on at once.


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
            sizes, pooled = [x.shape[a] for a in order], [x.shape[axis] for axis in axes]
            groups = [slice(first), slice(first, end := first + len(axes)), slice(end, None)]
            x, where = (_grouped(a.transpose(order), sizes, groups) for a in (x, where))

            def labels(rows: jax.Array) -> list[Any]:
                places = jnp.unravel_index(rows, pooled) if axes else ()
                return [i.astype(np.int32) for i in (jnp.full_like(rows, state.seen), *places)]

            k = state.keys.shape[-1]
            old = [c.reshape(len(x), -1, k).swapaxes(1, 2) for c in columns]
            new = (_merged if k <= _FEW and is_float(x.dtype) else _sorted)(old, x, where, labels)
            columns = [c.swapaxes(1, 2).reshape(state.keys.shape) for c in new]
        return _Leaders(columns[0], columns[1], columns[2:], state.seen + 1, state.dtype)

    def finish(self, state: _Leaders) -> tuple[jax.Array, jax.Array]:
        values = _values(state.keys, state.dtype.dtype)
        positions = jnp.asarray(np.stack([state.batches, *state.indices], -1))
        return _marked(values, state.batches >= 0, "somewhere fewer than `k` count"), positions


def _grouped(x: jax.Array, sizes: list[int], groups: list[slice]) -> jax.Array:
    """Merges each group of axes. One along which all of `x` is broadcast stays of size 1."""
    parts = [x.shape[g] if math.prod(x.shape[g]) == 1 else tuple(sizes[g]) for g in groups]
    return jnp.broadcast_to(x, sum(parts, ())).reshape([math.prod(part) for part in parts])


def _masked_keys(x: jax.Array, where: jax.Array) -> jax.Array:
    return jnp.where(where, _keys(x), np.iinfo(_key_type(x.dtype)).min)


def _sorted(columns: list[Any], x: jax.Array, where: jax.Array, labels: Any) -> list[Any]:
    """The leaders `[before, k, after]` among the old ones and the elements of `x`."""
    rows, where = lax.broadcasted_iota(np.int32, x.shape, 1), jnp.broadcast_to(where, x.shape)
    new = [_masked_keys(x, where), *labels(rows)]
    both = [jnp.concatenate(pair, 1) for pair in zip(columns, new, strict=True)]
    is_none = jnp.concatenate([columns[1] < 0, ~where], 1)  # An integer may have the lowest key.
    _, reversed_keys, *others = lax.sort([is_none, ~both[0], *both[1:]], 1, num_keys=2)
    return [column[:, : columns[0].shape[1]] for column in (~reversed_keys, *others)]


def _merged(columns: list[Any], x: jax.Array, where: jax.Array, labels: Any) -> list[Any]:
    """The same for floats. After the first batches few are new leaders, so it takes only those."""
    old, k = columns[0], columns[0].shape[1]
    is_sharded = jax.typeof(x).sharding.mesh.size > 1  # Each tile would gather all of it.
    on_cpu = _challengers if is_sharded or old.size <= _TILE * k else _challengers_by_tile
    keys, rows = lax.platform_dependent(old, x, where, cpu=on_cpu, default=_challengers)
    places = jnp.arange(k, dtype=np.int32)[:, None]
    moved = places + (keys[:, :, None] > old[:, None]).sum(1, np.int32)  # Where each old one goes.
    ahead = (moved[:, :, None] < places).sum(1, np.int32)  # How many old ones precede each place.
    is_old = _taken(moved, ahead) == places
    new = [_taken(keys, places - ahead), *labels(_taken(rows, places - ahead))]
    return [jnp.where(is_old, _taken(a, ahead), b) for a, b in zip(columns, new, strict=True)]


def _challengers_by_tile(
    old: jax.Array, x: jax.Array, where: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A tile stays in the cache, and takes only as many rounds as its own lists need."""
    before, _, after = x.shape
    width = min(after, _TILE)
    height = min(before, _TILE // width)
    across = -(-after // width)

    def visit(i: jax.Array, found: Any) -> Any:
        # JAX moves the last tiles inside the array. Where two overlap, they find the same.
        corner = [i // across * height, jnp.zeros_like(i), i % across * width]
        tiles = (
            lax.dynamic_slice(a, corner, np.minimum(a.shape, (height, a.shape[1], width)).tolist())
            for a in (old, x, where)
        )
        pairs = zip(found, _challengers(*tiles), strict=True)
        return tuple(lax.dynamic_update_slice(whole, tile, corner) for whole, tile in pairs)

    found = jnp.zeros_like(old), jnp.zeros(old.shape, np.int32)
    return lax.fori_loop(0, -(-before // height) * across, visit, found)


def _challengers(old: jax.Array, x: jax.Array, where: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The keys and rows of the best of `x` in order, for as long as any displaces one of `old`.

    It splits the rows into groups, and keeps the best key that is left in each. A round then reads
    one group, and the keys of the whole batch are never stored.
    """
    (before, count, after), k = x.shape, old.shape[1]
    lowest, size = np.iinfo(old.dtype).min, 1 << (math.isqrt(count).bit_length() - 1)
    padding = [(0, 0), (0, -count % size), (0, 0)]
    keys = jnp.pad(_masked_keys(x, where), padding, constant_values=lowest)

    def first(is_wanted: jax.Array) -> jax.Array:
        places = lax.broadcasted_iota(np.int32, is_wanted.shape, 1)
        return jnp.where(is_wanted, places, is_wanted.shape[1] - 1).min(1, keepdims=True)

    def to_beat(i: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(old, k - 1 - i, 1)

    def displaces(carry: Any) -> jax.Array:
        i, tops, *_ = carry
        return (i < k) & (tops.max(1, keepdims=True) > to_beat(i)).any()

    def take_best(carry: Any) -> Any:
        i, tops, last_key, last_row, found = carry
        best = tops.max(1, keepdims=True)
        # Where nothing is displaced any more, all read the first group, which stays in the cache.
        group = jnp.where(best > to_beat(i), first(tops == best), 0)
        start = jnp.minimum(group * size, count - size)  # The last group may be short.
        rows = start + jnp.arange(size, dtype=np.int32)[:, None]
        counts = _windows(where, start, size) & (rows >= group * size)
        members = _masked_keys(_windows(x, start, size), counts)
        # Elements are taken by falling key and then by rising row.
        row = start + first((members == best) & ((best != last_key) | (rows > last_row)))
        is_left = (members < best) | ((members == best) & (rows > row))
        top = jnp.where(is_left, members, lowest).max(1, keepdims=True)
        tops = jnp.where(jnp.arange(tops.shape[1])[:, None] == group, top, tops)
        pairs = zip(found, (best, row), strict=True)
        found = tuple(lax.dynamic_update_index_in_dim(a, b, i, 1) for a, b in pairs)
        return i + 1, tops, best, row, found

    tops = keys.reshape(before, -1, size, after).max(2)
    found = jnp.full_like(old, lowest), jnp.zeros(old.shape, np.int32)
    last_key, last_row = (a[:, :1] for a in found)
    return lax.while_loop(displaces, take_best, (0, tops, last_key, last_row, found))[-1]


def _windows(x: jax.Array, start: jax.Array, size: int) -> jax.Array:
    """`size` rows from each `start`. On a CPU that is much quicker than to gather them singly."""
    if x.shape[1] == 1:
        return x
    x = jnp.broadcast_to(x, (len(start), x.shape[1], start.shape[2]))
    window = functools.partial(lax.dynamic_slice, slice_sizes=[size], allow_negative_indices=False)
    # Fused with a gather, what reads it would not be vectorised.
    return lax.optimization_barrier(jax.vmap(jax.vmap(window, 1, 1))(x, start))


def _taken(x: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, rows, 1, mode="promise_in_bounds", wrap_negative_indices=False)
