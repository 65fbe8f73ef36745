"""Running totals that lose nothing over many batches, in the 32 bits that JAX has by default."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._base import pytree
from .statistic import Shape


@pytree
class Count:
    """An int64 in two words."""

    words: Any

    @classmethod
    def zeros(cls, shape: Shape) -> "Count":
        return cls(np.zeros((*shape, 2), np.uint32))

    def plus(self, x: jax.Array, axes: Shape = ()) -> "Count":
        """Adds the sum of integers or booleans over these axes."""
        with jax.enable_x64(True):
            total = lax.bitcast_convert_type(self.words, np.int64) + x.sum(axes, np.int64)
            return Count(lax.bitcast_convert_type(total, np.uint32))

    def rounded(self, dtype: Any) -> jax.Array:
        """A count that is not negative, as a float."""
        return self.words[..., 0].astype(dtype) + 2.0**32 * self.words[..., 1].astype(dtype)

    def on_host(self) -> np.ndarray:
        return np.ascontiguousarray(self.words).view(np.int64)[..., 0]

    def result(self) -> Any:
        """A JAX array, unless that could not hold it."""
        exact = self.on_host()
        narrow = exact.astype(jax.dtypes.canonicalize_dtype(np.int64))
        return jnp.asarray(narrow) if np.array_equal(narrow, exact) else exact


@pytree
class Total:
    """A float, and what rounding has taken from it (Knuth's two-sum)."""

    value: Any
    lost: Any

    @classmethod
    def zeros(cls, shape: Shape, dtype: Any) -> "Total":
        return cls(np.zeros(shape, dtype), np.zeros(shape, dtype))

    def plus(self, x: jax.Array) -> "Total":
        x += self.lost
        value = self.value + x
        added = value - self.value
        lost = (self.value - (value - added)) + (x - added)
        return Total(value, jnp.where(jnp.isfinite(lost), lost, 0))

    def on_host(self) -> np.ndarray:
        return self.value.astype(np.promote_types(self.value.dtype, np.float64)) + self.lost


def counted(count: Count, where: jax.Array, shape: Shape, axes: Shape) -> Count:
    """Adds how many elements of an array of this shape count, without broadcasting `where`."""
    repeats = np.prod([shape[axis] for axis in axes if where.shape[axis] == 1], dtype=np.int64)
    with jax.enable_x64(True):
        return count.plus(where.sum(axes, np.int64) * repeats)
