"""Turns the arguments of an inversion into arrays, and maps over their batch axes."""

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._base import HarvestError, NonInvertibleError, UsageError
from .._host import needs_64_bits
from .._runtime import can_hold
from .graph.graph import is_complex

T = TypeVar("T")


class LayoutError(UsageError):
    """The values given are not laid out as the function's results are."""


class DtypeError(UsageError):
    """The values given do not fit the types of the function's results."""


def is_numbers(x: Any) -> bool:
    """Whether it is a list, perhaps nested, of plain numbers."""
    if type(x) is not list or not x:
        return False
    return all(isinstance(item, numbers.Number | np.bool_) or is_numbers(item) for item in x)


def _is_loose_integer(x: Any) -> bool:
    """Whether it is an integer with no dtype of its own, so that the user may mean a float."""
    if type(x) is list:
        return all(map(_is_loose_integer, x))
    weak = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.integer) and x.weak_type
    return weak or type(x) is int


def _array(x: Any, floats: bool) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        return x
    _check_fits(x)
    try:
        if floats and _is_loose_integer(x):
            return jnp.asarray(x, float) if type(x) is list else jnp.asarray(x * 1.0)
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"Positional arguments must hold arrays, but one holds {x!r:.60}. Pass what is known "
            "as a keyword, or close over it."
        ) from error


def _check_fits(x: Any) -> None:
    """`f` would compute with such a value in 64 bits, so another one would give another result."""
    if type(x) is list and all(isinstance(n, float) for n in jax.tree.leaves(x)):
        with contextlib.suppress(ValueError):  # It is ragged, which the caller reports.
            x = np.asarray(x)
    is_integer = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu"
    if (isinstance(x, np.ndarray) and x.size > 1 and needs_64_bits(x)) or (
        is_integer and not can_hold(jax.dtypes.canonicalize_dtype(x.dtype), x)
    ):
        raise UsageError(
            f"An argument holds {x!r:.60}, which loses too much in JAX's 32 bits. Set "
            "`jax_enable_x64`, or pass a value that 32 bits can hold, such as a difference. To "
            "round it anyway, make it a JAX array."
        )


def with_arrays(use: Callable[[Any], T], values: Any) -> T:
    """Calls `use` on `values`, with arrays for leaves.

    A list of numbers is first tried as one array, and then as a pytree. A Python integer is first
    tried as an integer, and then as a float.
    """

    def read(is_leaf: Any) -> T:
        def attempt(floats: bool) -> T:
            return use(jax.tree.map(lambda x: _array(x, floats), values, is_leaf=is_leaf))

        if not any(map(_is_loose_integer, jax.tree.leaves(values, is_leaf))):
            return attempt(True)
        try:
            return attempt(False)
        except (NonInvertibleError, TypeError, OverflowError, UsageError) as error:
            as_integers = error
        try:
            return attempt(True)
        except DtypeError as as_floats:
            raise (as_integers if isinstance(as_integers, HarvestError) else as_floats) from None

    try:
        return read(is_numbers)
    except LayoutError as mismatch:
        if not any(map(is_numbers, jax.tree.leaves(values, is_numbers))):
            raise
        try:
            return read(None)
        except (LayoutError, TypeError):
            raise mismatch from None


def as_pairs(x: Any) -> Any:
    """A complex array or its type as a real one, with a last axis for the two parts."""
    if not is_complex(x):
        return x
    if isinstance(x, jax.core.ShapedArray):
        return _jax.trace(lambda z: [as_pairs(z)], [x]).out_avals[0]
    return jnp.stack([x.real, x.imag], -1)


def from_pairs(x: Any, like: Any) -> Any:
    """Undoes `as_pairs`, for an array of the type `like`."""
    return jax.lax.complex(*jnp.unstack(x, axis=-1)) if is_complex(like) else x


def bare(args: Sequence[Any]) -> Any:
    return args[0] if len(args) == 1 else tuple(args)


def leaf_names(f: Any, args: Sequence[Any]) -> list[str]:
    """What the function's own code calls each leaf of its arguments."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [
        (names[i] if i < len(names) else f"args[{i}]") + jax.tree_util.keystr(path)
        for i, arg in enumerate(args)
        for path, _ in jax.tree.leaves_with_path(arg)
    ]


def per_leaf(value: Any, args: Sequence[Any], option: str) -> list[Any]:
    """Spreads an option over the leaves. It may be laid out as they are, or be a flat list."""
    leaves = jax.tree.leaves(args)
    if len(leaves) == 1 and is_numbers(value):
        return [value]
    for layout in (bare(args), tuple(args), leaves):
        same_kind = {type(value), type(layout)} <= {list, tuple}
        with contextlib.suppress(TypeError, ValueError):
            return _spread(type(layout)(value) if same_kind else value, layout)
    raise UsageError(
        f"`{option}` must be one value, or one for each of the {len(leaves)} arrays, but it is "
        f"{value!r:.80}."
    )


def _spread(value: Any, layout: Any) -> list[Any]:
    own: Any = jax.tree.flatten(value, lambda x: x is None or (x is not value and is_numbers(x)))
    pairs = zip(own[0], own[1].flatten_up_to(layout), strict=True)
    return [x for x, part in pairs for _ in jax.tree.leaves(part)]


def over_events(f: Callable[[Any], T], args: Sequence[Any], event_ndims: Any) -> T:
    """Maps `f` over the batch axes of `args`."""
    if event_ndims is None:
        return f(args)
    batches = []
    each = per_leaf(event_ndims, args, "event_ndims")
    for x, given in zip(jax.tree.leaves(args), each, strict=True):
        n = given[0] if type(given) is list and len(given) == 1 else given
        if not isinstance(n, numbers.Integral) or isinstance(n, bool) or not 0 <= int(n) <= x.ndim:
            hint = " An array that is known goes in as a keyword." if len(args) > 1 else ""
            raise UsageError(
                f"`event_ndims` must be an integer from 0 to {x.ndim} for an array of shape "
                f"{x.shape}, not {n!r}.{hint}"
            )
        batches.append(x.shape[: x.ndim - int(n)])
    if len(set(batches)) > 1:
        raise UsageError(
            f"With `event_ndims={event_ndims!r}` the arrays have the batch shapes "
            f"{', '.join(map(str, batches))}, which must be equal. Give one number for each array, "
            "or pass what is shared as a keyword."
        )
    return functools.reduce(lambda f, _: jax.vmap(f), batches[0], f)(args)
