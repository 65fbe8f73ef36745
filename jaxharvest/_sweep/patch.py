"""The plant of a sweep: it moves the slices that a mask picks to the same slices of a value."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._harvest import Prefitted
from .._interpreter import as_index, is_inexact, is_wide, take_row, widened
from .._runtime import conform

MASKED = 2.0**13  # The size from which a score counts as masked. The smallest mask in use is -1e4.
_FLAT = 2.0**-46  # A smaller slope counts as none. It is the square of float32's precision.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Patch(Prefitted):
    """For each leaf, a mask and a value with the rank of its reap.

    A boolean mask picks the elements to replace. A mask of integers gives each element the index
    of the run that replaces it. A mask of floats is the share of the way that each element moves to
    its value. It is all zeros, and its gradient is the first-order effect.

    Attributes:
        probes: For masks of floats, more zeros like them. Their gradient counts the elements that
            may be masked scores: they have no slope, and a mask's size before or after the patch.
        index: That of this run, for a mask of integers.
        steps: The `Buffer.steps` that say which execution each row is, if that matters.
        flat: How many append axes are flattened into the rows of a `Buffer`. 0 without one.
    """

    masks: list[Any]
    probes: list[Any]
    values: list[Any]
    index: Any
    steps: Any
    lanes: int = dataclasses.field(metadata={"static": True})
    flat: int = dataclasses.field(metadata={"static": True})
    lost_digits: bool = dataclasses.field(metadata={"static": True})

    def reads(self, axis: int) -> bool:
        if axis < self.lanes + self.flat and self.steps is not None:
            return True
        if self.flat and axis >= self.lanes:
            axis = max(axis - self.flat + 1, self.lanes)
        return any(array.shape[axis] != 1 for array in (*self.masks, *self.values))

    def __call__(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]:
        place, is_row = self._place(position)

        def patched(x: Any, mask: Any, probe: Any, value: Any) -> Any:
            here = [*place, *[0] * mask.ndim][: mask.ndim - x.ndim]
            mask, aval = functools.reduce(take_row, here, mask), jax.typeof(x)
            if self.index is not None:  # `stages.py` looks for this equation.
                mask = lax.eq(self.index, mask)
            value = functools.reduce(take_row, here, value)
            if mask.dtype == bool:
                return jnp.where(_spread(mask & is_row, aval), conform(value, aval), x)
            if not is_inexact(x):
                return x
            # In the mask's dtype, so that a slice's terms are not summed in half precision.
            probe = functools.reduce(take_row, here, probe)
            share, probe = (_spread(jnp.where(is_row, m, 0), aval) for m in (mask, probe))
            return _towards(x, conform(value, aval), share, probe)

        probes = self.probes or [None] * len(leaves)
        return list(map(patched, leaves, self.masks, probes, self.values))

    def _place(self, position: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        """An execution's index in the reap, and whether it has one."""
        if not self.flat or not position:
            return position, True
        end = self.lanes + self.flat
        lanes, steps, inner = position[: self.lanes], position[self.lanes : end], position[end:]
        if self.steps is None:
            return (*lanes, 0, *inner), True
        rows = functools.reduce(take_row, lanes, self.steps)
        same = (rows == jnp.stack([as_index(step) for step in steps])[None]).all(1)
        return (*lanes, jnp.argmax(same), *inner), same.any()


def _spread(mask: Any, aval: Any) -> Any:
    """Broadcasts a mask to the shape and sharding of a site."""
    return conform(mask, aval.update(dtype=mask.dtype, weak_type=False))


@jax.custom_vjp
def _towards(x: Any, value: Any, share: Any, probe: Any) -> Any:
    """Only ever differentiated at a `share` of zero, where its rule spares an infinite `x`."""
    return x + share.astype(x.dtype) * (value - x)


def _backward(residuals: Any, cotangent: Any) -> tuple[Any, None, Any, Any]:
    x, value, share = residuals
    with widened(is_wide([x])):  # The metric may have set 64 bits for a block alone.
        wide = x.dtype if x.dtype.itemsize >= 4 else share.dtype
        x, value, slope = (a.astype(wide) for a in (x, value, cotangent))
        # An element that is not finite has no slope, so there is no estimate for a change of it.
        is_same = (x == value) | (jnp.isnan(x) & jnp.isnan(value))
        is_idle = ~jnp.isfinite(x) | ((slope == 0) & jnp.isinf(value))
        effect = (jnp.where(is_idle, 0, value - x) * slope).real
        effect = jnp.where(jnp.isfinite(x) | is_same, effect, jnp.nan)
        is_huge = jnp.maximum(abs(x), abs(value)) >= MASKED
        is_suspect = is_huge & (abs(slope) <= _FLAT) & jnp.isfinite(x) & ~is_same
        return cotangent, None, effect.astype(share.dtype), is_suspect.astype(share.dtype)


_towards.defvjp(lambda x, value, share, _: (x, (x, value, share)), _backward)
