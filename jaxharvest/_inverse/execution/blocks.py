"""Splits a Jacobian into the blocks that its structure leaves independent, and computes them.

One JVP gives a column of every block at once, so a batch of small systems takes as many JVPs as
one of them does.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._base import NonInvertibleError
from ..._interpreter import gathered
from ..graph.graph import Op, Var
from ..graph.links import ids
from ..graph.masks import Mask
from ..graph.rule import rule_of
from .pieces import rearrangement

# A block is factored in cubic time, and probing holds each array once for each of its unknowns.
MAX_UNKNOWNS, MAX_ENTRIES = 4096, 2**28


class Components:
    """A union-find over the elements of variables, which joins those that depend on each other."""

    def __init__(self) -> None:
        self._parent = np.zeros(0, np.int32)
        self._nodes: dict[Var, np.ndarray] = {}

    def _of(self, var: Var) -> np.ndarray:
        if var not in self._nodes:
            self._nodes[var] = ids(var.shape, len(self._parent))
            self._parent = np.concatenate([self._parent, self._nodes[var].ravel()])
        return self._nodes[var]

    def join(self, op: Op, operands: Sequence[Mask], results: Sequence[Mask]) -> None:
        """Joins the elements of the results with those of the operands that they depend on."""
        for i, j, link in rule_of(op).links(op):
            if not (operands[i] and results[j]):
                continue
            operand, result = op.ins[i], op.outs[j]
            sources, targets = link.labels()
            used, made = operands[i].bits(operand.shape), results[j].bits(result.shape)
            nodes = np.concatenate([self._of(operand)[used], self._of(result)[made]])
            labels = np.concatenate([sources[used], targets[made]])
            # Each label has one operand element that stands for it. The last slot serves -1.
            leader = np.full(operand.size + 1, -1, np.int32)
            leader[sources[used]] = self._of(operand)[used]
            reached = np.zeros(operand.size + 1, bool)
            reached[targets[made]] = True
            linked = reached[labels] & (leader[labels] >= 0)
            self._union(nodes[linked], leader[labels[linked]])

    def _union(self, a: np.ndarray, b: np.ndarray) -> None:
        while (apart := (a := self._find(a)) != (b := self._find(b))).any():
            a, b = a[apart], b[apart]
            np.minimum.at(self._parent, np.maximum(a, b), np.minimum(a, b))

    def _find(self, nodes: np.ndarray) -> np.ndarray:
        """Halves every path at once, so that a chain takes logarithmic time."""
        while (self._parent[roots := self._parent[nodes]] != roots).any():
            self._parent = self._parent[self._parent]
        return roots

    def labels(self, parts: Mapping[Var, Mask]) -> np.ndarray:
        """For the variables laid end to end, each element's component, or -1 outside its mask."""
        nodes = np.concatenate([self._of(var).ravel() for var in parts])
        inside = np.concatenate([mask.bits(var.shape).ravel() for var, mask in parts.items()])
        return np.where(inside, self._find(nodes), -1)


class BlockGroup(NamedTuple):
    """Blocks of one shape: the flat indices of each one's rows, and of its columns."""

    rows: np.ndarray
    columns: np.ndarray


def counts(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many rows and columns each label has. The last entry, for -1, is 0."""
    size = max(rows.max(), columns.max()) + 2
    heights, widths = (np.bincount(x[x >= 0], minlength=size) for x in (rows, columns))
    return heights, widths


class Blocks:
    """Rows and columns that share a label form a block. Those labelled -1 are in none."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray) -> None:
        self.rows, self.columns = rows, columns
        heights, widths = counts(rows, columns)
        self.width = int(widths.max())
        self.groups: list[BlockGroup] = []
        for code in np.unique((heights * (self.width + 1) + widths)[widths > 0]):
            height, width = divmod(int(code), self.width + 1)
            alike = (heights == height) & (widths == width)
            members = _members(rows, alike, height), _members(columns, alike, width)
            self.groups.append(BlockGroup(*members))

    @property
    def is_square(self) -> bool:
        return all(rows.shape == columns.shape for rows, columns in self.groups)

    def too_large(self, largest_array: int) -> str | None:
        if self.width > MAX_UNKNOWNS:
            return f"it ties {self.width} unknowns together, and the limit is {MAX_UNKNOWNS}"
        if self.width > 1 and self.width * largest_array > MAX_ENTRIES:
            return (
                f"its Jacobian takes {self.width} probes of {largest_array} elements each, and "
                f"the limit is {MAX_ENTRIES} in all"
            )
        return None

    def check_log_det(self, op: Op, largest_array: int) -> None:
        if excess := self.too_large(largest_array):
            raise NonInvertibleError(
                f"Cannot compute the log-determinant of {op}: {excess}. If some axes are batch "
                "axes, say so with `event_ndims`. `jh.inverse` works as it is."
            )

    def jacobians(self, f: Callable[[Any], Any], x: Any) -> list[Any]:
        """For each group, the `[block, row, column]` derivatives of a function of flat arrays."""
        slots = np.full(len(self.columns), -1, np.int32)
        for group in self.groups:
            slots[group.columns] = np.arange(group.columns.shape[1])

        def slope(slot: Any) -> Any:
            probe = jnp.where(slots == slot, jnp.ones_like(x), jnp.zeros_like(x))
            return jax.jvp(f, (x,), (probe,))[1]

        one = self.width == 1
        slopes = slope(0)[None] if one else jax.vmap(slope)(jnp.arange(self.width, dtype=jnp.int32))
        return [
            jnp.moveaxis(pick(slopes[: columns.shape[1]], rows), 0, -1)
            for rows, columns in self.groups
        ]

    def by_column(self, values: Sequence[Any]) -> Any:
        """Lays a `[block, column]` array for each group out as the flat unknowns are."""
        return _scattered(values, [group.columns for group in self.groups], len(self.columns))

    def by_row(self, values: Sequence[Any]) -> Any:
        return _scattered(values, [group.rows for group in self.groups], len(self.rows))


def _members(labels: np.ndarray, chosen: np.ndarray, size: int) -> np.ndarray:
    members = np.flatnonzero(chosen[labels])
    return members[np.argsort(labels[members], kind="stable")].reshape(-1, size)


def pick(flat: Any, index: np.ndarray) -> Any:
    """`flat[..., index]`, without a gather if a reshape or a slice will do."""
    take = rearrangement(flat.shape[-1:], index)
    return functools.reduce(lambda f, _: jax.vmap(f), range(flat.ndim - 1), take)(flat)


def _scattered(values: Sequence[Any], places: Sequence[np.ndarray], size: int) -> Any:
    order = np.concatenate([place.ravel() for place in places])
    index = np.full(size, -1, np.int32)
    index[order] = np.arange(len(order))
    return pick(flatten(values), index)


def flatten(arrays: Sequence[Any]) -> Any:
    return jnp.concatenate([jnp.ravel(gathered(array)) for array in arrays])


def unflatten(flat: Any, variables: Sequence[Var]) -> list[Any]:
    ends = np.cumsum([var.size for var in variables])
    pairs = zip(variables, ends, strict=True)
    return [flat[end - var.size : end].reshape(var.shape) for var, end in pairs]
