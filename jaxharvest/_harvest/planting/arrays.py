"""Turns what people plant into arrays of a site's type, and other small typed operations."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ... import _jax
from ..._interpreter import Lane
from ..._jax import Aval
from ..._runtime import Misfit, can_hold, describe
from ..indices.address import is_known
from ..indices.at import as_array

_KINDS = (np.bool_, np.integer, np.floating, np.complexfloating)

# Takes what must hold of a traced value, and the second half of the error if it does not.
Demand = Callable[[Any, str], None]


def as_leaves(value: Any, tree: Any, avals: Sequence[Aval], what: str, demand: Demand) -> list[Any]:
    """An array of the right dtype for each leaf of a site. A lone scalar serves them all."""
    if type(value).__name__ == "Buffer" and jax.tree.structure(value) != tree:
        raise Misfit(
            f"{what} is a `Buffer`, but plants address the unflattened append axes. To plant rows "
            "back, use `jh.at[:n].set(buffer.values[:n])`."
        )
    if jax.tree_util.all_leaves([value]) and not np.ndim(value):
        parts = [value] * tree.num_leaves
    else:
        try:
            parts = tree.flatten_up_to(value)
        except (TypeError, ValueError):
            raise Misfit(
                f"{what} has the structure {jax.tree.structure(value)}, but the site's value is "
                f"{describe(tree, avals)}. Give the same structure, or one scalar for all."
            ) from None
    return [_cast(x, aval.dtype, what, demand) for x, aval in zip(parts, avals, strict=True)]


def _cast(value: Any, dtype: Any, what: str, demand: Demand) -> Any:
    array = as_array(value)
    if array.dtype == dtype:
        return array if isinstance(array, jax.Array) else array.copy()
    have, want = _kind(array.dtype), _kind(dtype)
    if have is None and not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise Misfit(f"{what} holds {value!r:.60}, where it needs an array of {dtype}.")
    if have is None or want is None or have > want:
        raise Misfit(
            f"{what} has dtype {array.dtype}, which does not fit {dtype}. Plants are cast only "
            "upwards, in bool < int < float < complex, and keys take only keys of their own kind. "
            "`False` zeroes any kind of number."
        )
    if have == want == _KINDS.index(np.integer):
        problem = f"{what} holds integers that {dtype} cannot. Cast it, if you mean to."
        own, room = jnp.iinfo(array.dtype), jnp.iinfo(dtype)
        if not isinstance(array, jax.core.Tracer):
            if not can_hold(dtype, array):
                raise Misfit(problem)
        elif own.min < room.min or own.max > room.max:
            low, high = np.array([max(own.min, room.min), min(own.max, room.max)], array.dtype)
            demand(((array >= low) & (array <= high)).all(), problem)
    return array.astype(dtype)


def _kind(dtype: Any) -> int | None:
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)


def broadcasts(shape: Sequence[Any], target: Sequence[Any]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(n in (1, m) for n, m in pairs)


def with_rank(x: Any, rank: int) -> Any:
    return x if x.ndim == rank else x.reshape((1,) * (rank - x.ndim) + x.shape)


@jax.jit
def copied(x: Any) -> Any:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(jax.random.key_data(x).copy(), impl=jax.random.key_impl(x))
    return x.copy()


def where(condition: Any, new: Any, old: Any) -> Any:
    """`jnp.where`, with a condition over the first axes that may be known already."""
    if is_known(condition, True) and np.shape(new) == np.shape(old):
        return new
    if np.ndim(condition):
        rank = max(np.ndim(new), np.ndim(old))
        condition = condition.reshape(condition.shape + (1,) * (rank - condition.ndim))
    return jnp.where(condition, new, old)


def shared_varying(leaves: Sequence[Any]) -> frozenset[Hashable]:
    """The manual mesh axes that all these values or types vary over."""
    return frozenset.intersection(*map(_jax.varying, leaves)) if leaves else frozenset()


def any_varying(lanes: Sequence[Lane], tree: Any) -> frozenset[Hashable]:
    """The manual mesh axes of these lanes, and those that any leaf of `tree` varies over."""
    devices = frozenset(lane.name for lane in lanes if lane.check_vma)
    return devices.union(*map(_jax.varying, jax.tree.leaves(tree)))
