"""The plant of a sweep: it moves the slices that a mask picks to the same slices of a value."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._harvest import Prefitted
from .._interpreter import as_index, is_inexact, is_wide, take_row, widened
from .._runtime import conform
from .selection import Selection

MASKED = 2.0**13  # The size from which a score counts as masked. The smallest mask in use is -1e4.
_FLAT = 2.0**-46  # A smaller slope counts as none. It is the square of float32's precision.
_FAINT = 2.0**-32  # The same for an element of any size, which may be masked less deeply.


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
        faint_probes: The same for elements of any size.
        function: A fitted function plant that gives the values, if there are no `values`.
        index: That of this run, for a mask of integers.
        selections: If there are any, masks of integers are laid out as the selected part is.
        ways: For masks of floats, how much of the way each element has moved where their gradient
            is taken. Empty if none has.
        steps: The `Buffer.steps` that say which execution each row is, if that matters.
        flat: How many append axes are flattened into the rows of a `Buffer`. 0 without one.
        holds_function: Whether no derivative enters `function`.
    """

    masks: list[Any]
    probes: list[Any]
    faint_probes: list[Any]
    values: list[Any]
    function: Any
    index: Any
    selections: list[Selection]
    ways: list[Any]
    steps: Any
    lanes: int = dataclasses.field(metadata={"static": True})
    flat: int = dataclasses.field(metadata={"static": True})
    lost_digits: bool = dataclasses.field(metadata={"static": True})
    holds_function: bool = dataclasses.field(metadata={"static": True})

    def reads(self, axis: int) -> bool:
        if axis < self.lanes + self.flat and self.steps is not None:
            return True
        if self.function is not None and self.function.reads(axis):
            return True
        if self.flat and axis >= self.lanes:
            axis = max(axis - self.flat + 1, self.lanes)
        masks = [one.sizes for one in self.selections] or [mask.shape for mask in self.masks]
        return any(shape[axis] != 1 for shape in (*masks, *(x.shape for x in self.values)))

    def __call__(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]:
        place, is_row = self._place(position)

        def here(rank: int, i: int) -> list[Any]:
            return [*place, *[0] * rank][: rank - leaves[i].ndim]

        def row(arrays: list[Any], i: int) -> Any:
            return functools.reduce(take_row, here(arrays[i].ndim, i), arrays[i])

        def floats(arrays: list[Any], i: int) -> Any:
            # In the mask's dtype, so that a slice's terms are not summed in half precision.
            return _spread(jnp.where(is_row, row(arrays, i), 0), jax.typeof(leaves[i]))

        def mask_of(i: int) -> Any:
            if self.selections:
                one = self.selections[i]
                return one.picked(self.index, self.masks[i], here(len(one.sizes), i))
            mask = row(self.masks, i)
            # `stages.py` looks for this equation.
            return mask if self.index is None else lax.eq(self.index, mask)

        def patched(i: int, x: Any) -> Any:
            aval, is_exact = jax.typeof(x), not is_inexact(self.masks[i])
            mask = mask_of(i) if is_exact else None
            value = conform(computed[i] if computed else row(self.values, i), aval)
            if is_exact:
                return jnp.where(_spread(mask & is_row, aval), value, x)
            if not is_inexact(x):
                return x
            probes = [floats(p, i) if p else None for p in (self.probes, self.faint_probes)]
            start = _towards(x, value, floats(self.masks, i), probes)
            return _moved(start, x, value, floats(self.ways, i)) if self.ways else start

        def given(i: int, x: Any) -> Any:
            if self.holds_function:
                return lax.stop_gradient(x)
            if not self.ways or not is_inexact(x):
                return x
            # Where the function's result is unused, a NaN in its derivative must not spread.
            moves = [row(self.ways, j).any() for j in range(len(leaves))]
            return jnp.where(functools.reduce(operator.or_, moves), x, lax.stop_gradient(x))

        computed = self.function and self.function(
            list(starmap(given, enumerate(leaves))), position
        )
        return list(starmap(patched, enumerate(leaves)))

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


def _widened(share: Any, *arrays: Any) -> list[Any]:
    """Casts half precision to the dtype of a mask. XLA would skip the rounding before the cast."""

    def wide(x: Any) -> Any:
        return lax.reduce_precision(jnp.asarray(x, share.dtype), 8, jnp.finfo(x.dtype).nmant)

    return [jnp.asarray(x) if x.dtype.itemsize >= 4 else wide(x) for x in arrays]


def _moved(start: Any, x: Any, value: Any, way: Any) -> Any:
    """`start + way * (value - x)`. No line leads from or to what is not finite, so that stays."""
    dtype, (start, x, value) = x.dtype, _widened(way, start, x, value)
    gap = jnp.where((way != 0) & jnp.isfinite(value - x), value - x, 0)
    return (start + way.astype(x.dtype) * gap).astype(dtype)


@jax.custom_vjp
def _towards(x: Any, value: Any, share: Any, probes: list[Any]) -> Any:
    """Only ever differentiated at a `share` of zero, where its rule spares an infinite `x`."""
    return x + share.astype(x.dtype) * (value - x)


def _backward(residuals: Any, cotangent: Any) -> tuple[Any, None, Any, Any]:
    x, value, share, probes = residuals
    with widened(is_wide([x])):  # The metric may have set 64 bits for a block alone.
        x, value, slope = _widened(share, x, value, cotangent)
        # An element that is not finite has no slope, so there is no estimate for a change of it.
        is_same = (x == value) | (jnp.isnan(x) & jnp.isnan(value))
        is_idle = ~jnp.isfinite(x) | ((slope == 0) & jnp.isinf(value))
        effect = (jnp.where(is_idle, 0, value - x) * slope).real
        effect = jnp.where(jnp.isfinite(x) | is_same, effect, jnp.nan)
        is_huge = jnp.maximum(abs(x), abs(value)) >= MASKED
        is_changed = jnp.isfinite(x) & ~is_same
        flags = is_changed & is_huge & (abs(slope) <= _FLAT), is_changed & (abs(slope) <= _FAINT)
        pairs = zip(probes, flags, strict=True)
        counts = [None if probe is None else flag.astype(probe.dtype) for probe, flag in pairs]
        return cotangent, None, effect.astype(share.dtype), counts


_towards.defvjp(lambda x, *others: (x, (x, *others)), _backward)
