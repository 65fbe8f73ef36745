"""Keeps the values of plain sites in a Python list, as hand-written code would.

A `Record` serves any site, but costs several small operations for each sow. Most sows outside `jit`
and loops need none of it: they are reaped whole, and nothing is planted. Those wait here. If a site
turns out to need a `Record` after all, its earlier executions are handed over to it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._interpreter import is_wide, join, on_same_devices
from .._jax import Aval
from .._runtime import Sown, strong


class DirectSite(NamedTuple):
    """The executions of one site so far. They agree in mode, structure and type."""

    sowns: list[Sown]
    rows: list[Sequence[Any]]
    avals: list[Aval]

    def accepts(self, sown: Sown, avals: list[Aval]) -> bool:
        return sown.mode == self.sowns[0].mode == "append" and avals == self.avals

    def reaped(self) -> Any:
        first = self.sowns[0]
        if first.mode == "append":
            return first.tree.unflatten([_stacked(on_same_devices([x for (x,) in self.rows]))])
        return first.tree.unflatten(
            [strong(x) if a.weak_type else x for x, a in zip(self.rows[0], self.avals, strict=True)]
        )


@functools.partial(jax.jit, inline=True)  # One dispatch, where `jnp.stack` checks each row.
def _stacked(rows: Sequence[Any]) -> Any:
    return join([strong(x) for x in rows], jnp.stack)


def plain_avals(sown: Sown, leaves: Sequence[Any], settings: Any) -> list[Aval] | None:
    """The types of an execution, or None if it needs a check, a mesh, or other `settings`."""
    is_array = sown.tree.num_nodes == len(leaves) == 1  # A pytree may refuse a new axis.
    if not (sown.mode == "strict" or (sown.mode == "append" and is_array)):
        return None
    avals = []
    for x in leaves:
        if not isinstance(x, jax.Array) or not (aval := jax.typeof(x)).sharding.mesh.empty:
            return None
        avals.append(aval)
    is_usual = sown.settings == settings and (settings[0] or not is_wide(avals))
    return avals if is_usual and not (sown.flaw or sown.flagged) else None
