"""The part of a site that a sweep's `select` picks, and the way from that part back to the site.

A sweep's slices are those of `reap[index]`, but its masks are laid out as the reap is. An index
array may repeat an element, so slices may overlap, and one slice may hold an element twice.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._base import pytree
from .._harvest import Address, Index
from .._interpreter import as_index, on_auto_axes

_NO_SLICE = np.iinfo(np.int32).max  # Not negative, since that would count from the end.


@pytree
class Selection:
    """Where each element of `reap[index]` is in one leaf's reap.

    Attributes:
        places: For an axis of the reap, each element's index on it, with the rank of `reap[index]`.
            An axis that is taken whole and is not swept has none.
        sizes: The shape of a mask. It is 1 on the axes without places.
        block: The axes of `reap[index]` that index arrays make.
    """

    places: dict[int, Any]
    sizes: tuple[int, ...] = jax.tree.static()
    block: tuple[int, ...] = jax.tree.static()

    @classmethod
    def of(
        cls, index: Index, address: Address, shape: Sequence[Any], swept: Sequence[int]
    ) -> "Selection":
        """`shape` is that of the reap, and `swept` are axes of `reap[index]`."""
        dims, items, places = address.dims, index.padded(len(shape)), {}
        block = tuple(i for i, axis in enumerate(dims) if not isinstance(axis, int))
        for i, axis in enumerate(dims):
            if isinstance(axis, int) and (i in swept or slice(*items[axis]) != slice(None)):
                rows = np.arange(shape[axis], dtype=np.int32)[slice(*items[axis])]
                places[axis] = np.expand_dims(rows, list({*range(len(dims))} - {i}))
        after = len(dims) - 1 - block[-1] if block else 0
        for axis, array in address.arrays.items():
            before = len(dims) - after - array.ndim
            places[axis] = array.reshape((1,) * before + array.shape + (1,) * after)
        sizes = tuple(size if axis in places else 1 for axis, size in enumerate(shape))
        return cls(places, sizes, block)

    def spread(self, entries: Any) -> Any:
        """A mask of the reap, from booleans or shares that broadcast to `reap[index]`."""
        if entries.dtype != bool and self.block:
            entries = jnp.where(self._are_first(entries.shape), entries, 0)
        return self._scatter(range(len(self.sizes)), entries)

    def picked(self, index: Any, numbers: Any, place: Sequence[Any]) -> Any:
        """The mask of the execution at `place`, for the slice whose number is `index`."""
        for axis, i in enumerate(place):
            if axis in self.places:
                numbers = jnp.where(self.places[axis] == as_index(i), numbers, _NO_SLICE)
        own = range(len(place), len(self.sizes))
        scatter: Any = lambda selection, hits: selection._scatter(own, hits)  # noqa: E731
        if _jax.maps_explicit_axis():  # JAX cannot infer the sharding of a batched scatter.
            scatter = on_auto_axes(scatter, [None] * len(own))
        return scatter(self, lax.eq(index, numbers))  # `stages.py` looks for this equation.

    def _scatter(self, axes: Sequence[int], entries: Any) -> Any:
        shape, flat = [self.sizes[axis] for axis in axes], jnp.zeros((), np.int32)
        for axis in axes:
            flat = flat * self.sizes[axis] + self.places.get(axis, 0)
        flat, entries = jnp.broadcast_arrays(flat, entries)
        mask = jnp.zeros(math.prod(shape), entries.dtype).at[flat]
        return (mask.max if entries.dtype == bool else mask.add)(entries).reshape(shape)

    def _are_first(self, swept: Sequence[int]) -> Any:
        """For each element of the block, whether its slice has not held it before."""
        shape = [n if i in self.block else 1 for i, n in enumerate(swept)]
        slices = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        arrays = [
            place
            for place in self.places.values()
            if all(n == 1 or i in self.block for i, n in enumerate(place.shape))
        ]
        keys = jnp.stack(jnp.broadcast_arrays(slices, *arrays), -1)
        if keys.shape[:-1] == slices.shape or not keys.size:
            return np.True_
        rows = keys.reshape(-1, keys.shape[-1])
        _, firsts = jnp.unique(rows, return_index=True, axis=0, size=len(rows))
        return jnp.zeros(len(rows), bool).at[firsts].set(True).reshape(keys.shape[:-1])
