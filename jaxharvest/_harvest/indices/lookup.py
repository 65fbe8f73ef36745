"""Finds the few entries of a long index that name the running execution.

Comparing all n entries at each of n steps would take quadratic time. So the entries are sorted by
their row once, and each execution searches for its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._base import pytree
from ..._interpreter import as_index

# (operands, carry, entry numbers) -> carry. It must leave out entries of other executions, and
# the numbers past the last entry, which pad the last group.
Visitor = Callable[[Any, Any, Any], Any]


@pytree
class Lookup:
    """The entries of an index, sorted by their row on one leading axis.

    Attributes:
        rows: The sorted rows.
        order: The entries in that order, then padding. Those of one row keep their own order.
        width: How many entries are visited at once.
        groups: How many such groups cover any one row, or None if the rows are traced.
    """

    rows: Any
    order: Any
    axis: int = jax.tree.static()
    width: int = jax.tree.static()
    groups: int | None = jax.tree.static()

    @classmethod
    def of(cls, rows: Any, axis: int, width: int, most: int | None = None) -> "Lookup":
        """`most` bounds how many entries of one row matter."""
        xp: Any = jnp if isinstance(rows, jax.Array) else np
        most = most or most_alike(rows)
        order = xp.argsort(rows, stable=True).astype(np.int32)
        padded = xp.concatenate([order, np.full(width, len(rows), np.int32)])
        return cls(rows[order], padded, axis, width, most and -(-most // width))

    def visit(
        self, position: Any, visitor: Visitor, operands: Any, carry: Any, only_fills: bool = False
    ) -> Any:
        """A visitor that `only_fills` has no effect, and its derivative does not read the carry."""
        row = as_index(position[self.axis])
        if self.groups is None:
            return _visit_own(visitor, only_fills, self, row, operands, carry)
        return self._visit(self._search(row, "left"), self.groups, visitor, operands, carry)

    def _search(self, row: Any, side: str) -> Any:
        return jnp.searchsorted(self.rows, row, side, method="scan_unrolled").astype(np.int32)

    def _groups_of(self, row: Any) -> tuple[Any, Any]:
        """Where the entries of a row start, and how many groups they fill."""
        start, stop = (self._search(row, side) for side in ("left", "right"))
        return start, -((start - stop) // self.width)

    def _visit(self, start: Any, groups: Any, visitor: Visitor, operands: Any, carry: Any) -> Any:
        def step(group: Any, carry: Any) -> Any:
            first = as_index(start + group * self.width).astype(np.int32)
            return visitor(operands, carry, lax.dynamic_slice_in_dim(self.order, first, self.width))

        if type(groups) is int and groups == 1:
            return step(0, carry)
        return lax.fori_loop(0, groups, step, carry)


def most_alike(rows: Any) -> int | None:
    """The largest number of entries that one row has, if the rows are known."""
    return None if isinstance(rows, jax.Array) else int(np.unique_counts(rows).counts.max())


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _visit_own(
    visitor: Visitor, only_fills: bool, lookup: Lookup, row: Any, operands: Any, carry: Any
) -> Any:
    return lookup._visit(*lookup._groups_of(row), visitor, operands, carry)


@_visit_own.defjvp
def _visit_enough(visitor: Visitor, only_fills: bool, primals: Any, tangents: Any) -> Any:
    """JAX has no reverse derivative of a loop of unknown length, so this picks among fixed ones."""
    lookup, row = primals[:2]
    start, groups = lookup._groups_of(row)
    most = -(-len(lookup.rows) // lookup.width)
    lengths = [*(n for n in (4, 64) if n < most), most]
    visits = [functools.partial(lookup._visit, start, n, visitor) for n in lengths]
    # Without `checkpoint`, each step would store the longest loop's residuals, and the operands.
    loops = [jax.checkpoint(visit, prevent_cse=False) for visit in visits]
    pick = functools.partial(lax.switch, (groups > np.array(lengths)).sum(), loops)
    with _jax.marked(_jax.OUR_COND):
        out, slopes = jax.jvp(jax.checkpoint(pick, prevent_cse=False), primals[2:], tangents[2:])
    # Inside a `switch`, XLA copies the carry at each step.
    return (_visit_own(visitor, only_fills, *primals) if only_fills else out), slopes
