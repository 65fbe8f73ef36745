"""The slices of a sender or a receiver."""

import dataclasses
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base import UsageError
from .._harvest import Index
from .._interpreter import gathered
from .._runtime import Misfit, Name
from .._sweep import SweptSite
from .labels import Labels, compact

Part = tuple[int, ...] | Index


def checked_parts(given: Any, what: str) -> dict[str, Part]:
    usage = "{'heads': (0, 3), 'mlp': 0, 'embed': ()}"
    if not hasattr(given, "items") or not given or not all(isinstance(k, str) and k for k in given):
        raise UsageError(f"`{what}` maps paths to axes, as in `{usage}`, but got {given!r:.60}.")
    return {path: _checked_part(part, f"{what}[{path!r}]") for path, part in given.items()}


def _checked_part(part: Any, what: str) -> Part:
    if isinstance(part, Index) and not part.earlier:
        if any(isinstance(x, jax.core.Tracer) for x in part.arrays):
            raise UsageError(f"The index of `{what}` cannot be traced. Pass Python integers.")
        return part
    try:
        return tuple(map(operator.index, part if np.iterable(part) else [part]))
    except TypeError:
        raise UsageError(
            f"`{what}` must be an axis, several, or `jh.at[index]`, but got {part!r:.60}."
        ) from None


@dataclasses.dataclass(frozen=True, eq=False)
class Slices:
    """A site, divided as the user asked.

    Attributes:
        key: What the user called it.
        part: The axes that tell the slices apart, or the index of the only one.
        shape: The sizes of those axes.
        labels: For each leaf, the slice that each element of its reap is in, or -1.
    """

    key: str
    site: SweptSite
    part: Part
    shape: tuple[int, ...]
    labels: list[Labels]

    @classmethod
    def of(cls, key: str, site: SweptSite, part: Part) -> "Slices":
        if site.flat or site.unbounded:
            raise Misfit("how often it runs depends on data, so it cannot be held. Use a `scan`.")
        if site.repeats and site.execution.sown.mode != "append":
            raise Misfit('it is clobbered, so its values cannot be held. Use `mode="append"`.')
        reaped = [(*site.layout.shape, *aval.shape) for aval in site.execution.avals]
        found = [(_at if isinstance(part, Index) else _on_axes)(part, shape) for shape in reaped]
        if len(shapes := {shape for shape, _ in found}) != 1:
            raise Misfit(f"its arrays {reaped} must agree on the axes {part}. Sow them apart.")
        return cls(key, site, part, shapes.pop(), [labels for _, labels in found])

    @property
    def name(self) -> Name:
        return self.site.execution.sown.name

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def spans_executions(self) -> bool:
        """Whether one slice lies in several executions, so that one part of it may feed another."""
        layout = self.site.layout
        axes = range(len(layout.lanes), len(layout.shape))
        for labels in self.labels:
            for axis in (axis for axis in axes if labels.shape[axis] > 1):
                rows = np.moveaxis(compact(labels), axis, 0)
                own = [set(np.unique(row).tolist()) - {-1} for row in rows]
                if len(rows) == 1 or sum(map(len, own)) > len(set().union(*own)):
                    return True
        return False

    def unflatten(self, leaves: Any) -> Any:
        return self.site.execution.sown.tree.unflatten(leaves)

    def masks(self, i: Any) -> list[Any]:
        """The elements of slice `i`, which may be traced. None are in a negative one."""
        return [(compact(labels) == i) & (i >= 0) for labels in self.labels]

    def spread(self, slices: Any) -> list[Any]:
        """From an entry for each slice, a mask for each leaf. It is zero outside all slices."""
        return [jnp.pad(slices, (0, 1))[compact(labels)] for labels in self.labels]

    def any_in_each(self, flags: list[Any]) -> Any:
        """For each slice, whether it has one of these elements."""
        found = jnp.zeros(self.count + 1, bool)
        for flag, labels in zip(flags, map(compact, self.labels), strict=True):
            axes = tuple(axis for axis, n in enumerate(labels.shape) if n == 1)
            found = found.at[labels].max(gathered(flag).any(axes, keepdims=True))
        return found[:-1]


def _on_axes(axes: Any, shape: tuple[int, ...]) -> tuple[tuple[int, ...], Labels]:
    try:
        axes = np.lib.array_utils.normalize_axis_tuple(axes, len(shape))
    except ValueError:
        raise Misfit(f"{axes} must be different axes of its reaped shape, {shape}.") from None
    sizes = tuple(shape[axis] for axis in axes)
    labels = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes).transpose(np.argsort(axes))
    others = [axis for axis in range(len(shape)) if axis not in axes]
    return sizes, np.broadcast_to(np.expand_dims(labels, others), shape)


def _at(index: Any, shape: tuple[int, ...]) -> tuple[tuple[int, ...], Labels]:
    if sum(item is not ... for item in index.items) > len(shape):
        raise Misfit(f"{index!r} has more axes than its reaped shape, {shape}.")
    items = [
        slice(*x) if isinstance(x, tuple) else np.asarray(x) for x in index.by_axis(len(shape))
    ]
    is_whole = [isinstance(item, slice) and item == slice(None) for item in items]
    labels = np.full(
        [1 if whole else n for whole, n in zip(is_whole, shape, strict=True)], -1, "i4"
    )
    try:
        labels[tuple(items)] = 0
    except IndexError as error:
        raise Misfit(f"{index!r} does not fit its reaped shape, {shape}: {error}.") from None
    if not (labels == 0).any():
        raise Misfit(f"{index!r} selects nothing of its reaped shape, {shape}.")
    return (), np.broadcast_to(labels, shape)
