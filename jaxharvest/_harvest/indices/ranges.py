"""Bounds the executions that indices name, so that a loop can stop after the last."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._interpreter import Need, RowRange
from .address import Address

_ALL = RowRange()


def row_ranges(addresses: Sequence[Address]) -> Need:
    """For each append axis, a range that holds every row which any of the addresses names."""
    by_axis = zip(
        *([_ends(a, i) for i in range(a.lanes, a.leading)] for a in addresses), strict=False
    )
    return tuple(_around([row for rows in ends for row in rows]) for ends in by_axis)


def _ends(address: Address, axis: int) -> list[Any]:
    """Numbers or arrays, among which are the lowest and the highest row."""
    if (span := address.spans[axis]) is None:
        return [address.arrays[axis]]
    last = _ALL.last if span.length is None else span.start + span.step * (span.length - 1)
    return [min(span.start, _ALL.last), min(last, _ALL.last)]


def _around(rows: list[Any]) -> RowRange:
    xp: Any = jnp if any(isinstance(row, jax.Array) for row in rows) else np
    flat = xp.concatenate([xp.asarray(row, np.int32).ravel() for row in rows])
    flat = flat.clip(*_ALL)  # So that no number of steps overflows.
    first, last = flat.min(initial=_ALL.last), flat.max(initial=0)
    return RowRange(first, last) if xp is jnp else RowRange(int(first), int(last))
