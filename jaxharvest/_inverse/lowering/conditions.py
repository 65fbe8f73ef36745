"""Rewrites the choice in `jnp.select` and `jnp.piecewise` as elementwise logic.

They stack their conditions and take an `argmax`, which looks as if it mixed elements. Row by row it
is a chain of comparisons, which the solver of piecewise functions can follow.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..graph.graph import Var, is_float

# Computes a row from the values of the leaves.
Row = Callable[[Mapping[Var, Any]], Any]
_MAX_ROWS = 64


class _OpaqueError(Exception):
    """An array cannot be taken apart into rows."""


def unstacked_argmax(var: Var, params: Any) -> tuple[Callable[..., list[Any]], list[Var]] | None:
    """The `argmax` of a stack of conditions as an elementwise function, and its operands."""
    (axis,), dtype, leaves = params["axes"], params["index_dtype"], dict[Var, None]()
    if is_float(var) or not 1 < var.shape[axis] <= _MAX_ROWS:
        return None
    try:
        rows = _rows(var, axis, leaves)
    except _OpaqueError:
        return None

    def argmax(*args: Any) -> list[Any]:
        values = dict(zip(leaves, args, strict=True))
        best, *others = (row(values) for row in rows)
        index = jnp.zeros((), dtype)
        for i, row in enumerate(others, 1):
            index, best = jnp.where(row > best, np.array(i, dtype), index), jnp.maximum(row, best)
        return [index]

    return argmax, list(leaves)


def _rows(var: Var, axis: int, leaves: dict[Var, None]) -> list[Row]:
    def leaf(own: Var, take: Callable[[Any], Any] = lambda x: x) -> Row:
        leaves[own] = None
        return lambda values: take(values[own])

    def inner(own: Var) -> list[Row]:
        return _rows(own, axis, leaves)

    def total(rows: Sequence[Row]) -> Row:
        return lambda values: sum(row(values) for row in rows)

    count, shape = var.shape[axis], var.shape[:axis] + var.shape[axis + 1 :]
    if not var.live:
        return [leaf(var, lambda x, i=i: lax.index_in_dim(x, i, axis, False)) for i in range(count)]  # type: ignore[misc]
    if (op := var.producer) is None:
        raise _OpaqueError
    params, (first, *_) = op.params, op.ins
    kept = tuple(i for i in range(len(var.shape)) if i != axis)
    match op.name:
        case "stack" if params["axis"] == axis:
            return list(map(leaf, op.ins))
        case "broadcast_in_dim" if params["broadcast_dimensions"] == kept and first.shape == shape:
            return [leaf(first)] * count
        case "concatenate" if params["dimension"] == axis:
            return list(itertools.chain(*map(inner, op.ins)))
        case "slice" if (
            not params["strides"] and first.size * count == var.size * first.shape[axis]
        ):
            return inner(first)[params["start_indices"][axis] :][:count]
        case "convert_element_type" if first.dtype == bool:
            return [lambda values, row=row: row(values).astype(var.dtype) for row in inner(first)]  # type: ignore[misc]
        case "cumsum" if params["axis"] == axis and not params["reverse"]:
            rows = inner(first)
            return [total(rows[: i + 1]) for i in range(count)]
    raise _OpaqueError
