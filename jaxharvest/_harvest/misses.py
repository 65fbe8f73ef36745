"""Notices an index that names a step which never runs.

On an axis that depends on data there is no range to check an index against. So the running program
keeps a flag for each entry of the index, which the executions that it names set.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._interpreter import Check, Use, gathered
from .._runtime import Layout
from .indices.address import Address, every
from .indices.at import Index
from .planting.arrays import any_varying
from .stores import zeros

PADS = (
    "Pass missing='ignore' to pad with zeros, or reap with `capacity=n` in the place of `select`, "
    "whose `Buffer` counts the steps."
)


class Misses:
    """The indices of one site that may miss.

    Attributes:
        addresses: Those of the indices, which `note` takes. Only their leading axes matter.
    """

    def __init__(self) -> None:
        self.addresses: list[Address] = []
        self._indices: list[tuple[Index, bool]] = []

    def watch(self, index: Index, address: Address, layout: Layout, is_edit: bool) -> None:
        if address.entries and any(map(address.restricts, _open_axes(address, layout))):
            self.addresses.append(address)
            self._indices.append((index, is_edit))

    def flags(self, flags: Any, uses: Sequence[Use], start: Any) -> list[Any]:
        """The cell, typed for these uses. If it is new, all the `start` rows before it have run."""
        lanes = uses[0].lanes
        varying = any_varying(lanes, [self.addresses, [(u.info.avals, u.info.pred) for u in uses]])
        if flags is not None:
            return [_jax.vary(x, varying - {lane.name for lane in lanes}) for x in flags]
        flag = jax.core.ShapedArray((), bool)
        return [
            zeros(lanes, (address.entries,), flag, varying) | ran_before(address, start)
            for address in self.addresses
        ]

    def checks(self, flags: Sequence[Any], layout: Layout, site: str) -> tuple[Any, Any]:
        """The checks of the edit, and those of `select`.

        Each entry of an edit must have run in some lane. An integer of `select` must have run in
        every lane. An index array of `select` is padded, and fails here only if no step of it ran.
        """
        checks: dict[bool, list[Check]] = {True: [], False: []}
        for (index, is_edit), address, ran in zip(
            self._indices, self.addresses, flags, strict=True
        ):
            ran = gathered(ran)
            if is_edit:
                ran = ran.any(tuple(range(address.lanes)))
            elif any(np.ndim(address.arrays.get(a, 0)) for a in _open_axes(address, layout)):
                ran = ran.any()
            else:
                ran = _by_lane(ran.any(-1), address)
            cure = 'Give the edit mode="drop" if it may miss.' if is_edit else PADS
            message = (
                f"{site}: {index!r} is out of range. It names a step that never ran, on the "
                f"leading axes {layout.describe()}, where ? depends on data. {cure}"
            )
            checks[is_edit].append(Check(ran, message))
        return checks[True], checks[False]


def _by_lane(ran: Any, address: Address) -> Any:
    """Keeps the lane axes that the address slices."""
    for axis, span in reversed(list(enumerate(address.spans[: address.lanes]))):
        ran = ran.any(axis) if span is None else span.of(ran, axis)
    return ran


def _open_axes(address: Address, layout: Layout) -> list[int]:
    """Those that depend on data. Among unlike executions, an address may not have them all."""
    return [axis for axis, size in enumerate(layout.shape[: address.leading]) if size is None]


def ran_before(address: Address, rows: Any) -> Any:
    if isinstance(rows, int) and not rows:
        return False
    if (span := address.spans[address.lanes]) is not None:
        return jnp.asarray(span.taken(rows)) > 0
    row = address.per_entry(address.lanes)
    return (row >= 0) & (row < rows)


def note(addresses: Sequence[Address], flags: Sequence[Any], position: Any) -> list[Any]:
    """Sets the flags of the entries that name the running execution."""
    return [
        address.lookup.visit(position, _note_some, (address.flattened(), position), ran)
        if address.lookup and address.searches(position)
        else ran | _names(address, position)
        for address, ran in zip(addresses, flags, strict=True)
    ]


def _names(address: Address, position: Any) -> Any:
    return every([address.locate(position)[0], address.hits(position)])


def _note_some(operands: Any, ran: Any, entries: Any) -> Any:
    address, position = operands
    named = _names(address.only(entries), position)
    return ran.at[jnp.where(named, entries, len(ran))].set(np.True_, mode="drop")
