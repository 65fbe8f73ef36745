"""Which elements of an operand can affect which elements of a result.

A *link* describes that for one operand and one result. It says what can be computed from what is
known (`push`), what must be known to compute something (`pull`), and which elements depend on one
another (`labels`). A link may claim a dependence that is not there, but never misses one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .masks import ALL, NONE, NOWHERE, Box, Cases, Mask, Shape, as_slice, compress, ranked


def ids(shape: Shape, start: int = 0) -> np.ndarray:
    """Numbers the elements of an array in row-major order."""
    size = math.prod(shape)
    return np.arange(start, start + size, dtype=np.int32).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Axes:
    """Operand axis `i` is the result's axis `kept[i]`. Along the others, anything may mix."""

    source: Shape
    target: Shape
    kept: Sequence[int | None]

    @staticmethod
    def aligned(source: Shape, target: Shape, mixed: Sequence[int] = ()) -> "Axes":
        """Axes correspond as they do in broadcasting, but for the `mixed` ones."""
        axes = range(len(target) - len(source), len(target))
        pairs = zip(axes, source, strict=True)
        kept = [
            axis if size == target[axis] and axis not in mixed else None for axis, size in pairs
        ]
        return Axes(source, target, kept)

    @staticmethod
    def dense(source: Shape, target: Shape) -> "Axes":
        return Axes(source, target, [None] * len(source))

    @functools.cached_property
    def _reversed(self) -> "Axes":
        back = {axis: i for i, axis in enumerate(self.kept)}
        return Axes(self.target, self.source, [back.get(i) for i in range(len(self.target))])

    def push(self, known: Mask) -> Mask:
        """The result's elements that draw only on `known` ones."""
        if known is ALL or known is NONE:
            return known
        rank = len(self.source)
        mixed = tuple(i for i, axis in enumerate(self.kept) if axis is None)
        table, at = ranked(known.table, rank + 1), ranked(known.at, rank)
        one = at.max(mixed, keepdims=True)
        agreed = ((at == one) | (at < 0)).all(mixed, keepdims=True)
        table = np.asarray(table.all(mixed, keepdims=True))
        table = np.where(agreed[..., None], table, table.all(-1, keepdims=True))
        return Mask.of(self._place(table), known.key, self._place(one))

    def pull(self, wanted: Mask) -> Mask:
        """The operand's elements that `wanted` ones may draw on."""
        return ~self._reversed.push(~wanted)

    def _place(self, array: np.ndarray) -> np.ndarray:
        """Puts the kept axes where the result has them. The mixed ones have size 1."""
        rank, places = len(self.source), [axis for axis in self.kept if axis is not None]
        array = array.squeeze(tuple(i for i, axis in enumerate(self.kept) if axis is None))
        order = [*np.argsort(places), *range(len(places), array.ndim)]
        new = tuple(i for i in range(len(self.target)) if i not in places)
        return np.expand_dims(array.transpose(order), new) if rank or new else array

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Numbers both sides' elements, so that only those with equal numbers are linked."""
        pairs = zip(self.source, self.kept, strict=True)
        groups = ids(tuple(1 if axis is None else size for size, axis in pairs))
        placed = self._place(groups)
        return np.broadcast_to(groups, self.source), np.broadcast_to(placed, self.target)


@dataclasses.dataclass(frozen=True)
class Copies:
    """The result's elements are copies of the operand's.

    Attributes:
        find: Returns the flat index of each one's original, or -1 if it has none in this operand.
            It is costly, and often not needed. A large one is not kept.
        total: Whether each is known to have one.
    """

    source: Shape
    target: Shape
    find: Callable[[], np.ndarray]
    total: bool

    @property
    def index(self) -> np.ndarray:
        return self.find()

    def move(self, array: np.ndarray, fill: object) -> np.ndarray:
        """Moves an array of facts as the elements move. It may have further axes at the end."""
        further = array.shape[len(self.source) :]
        flat = np.broadcast_to(array, self.source + further).reshape(-1, *further)
        return np.concatenate([flat, np.full((1, *further), fill, flat.dtype)])[self.index]

    def move_cases(self, cases: Cases, fill: object) -> tuple[np.ndarray, object, np.ndarray]:
        rank = len(self.source)
        at = NOWHERE if cases.key is None else self.move(ranked(cases.at, rank), -1)
        return self.move(ranked(cases.table, rank + 1), fill), cases.key, at

    def push(self, known: Mask) -> Mask:
        if known is ALL or (known is NONE and self.total):
            return known
        return Mask.of(*self.move_cases(known, True))

    def pull(self, wanted: Mask) -> Mask:
        if wanted is NONE:
            return NONE
        pulled, chosen = self.originals(wanted)
        if pulled.key is None:
            return pulled
        distinct = (wanted.bits(self.target) & (self.index >= 0)).sum() == (chosen >= 0).sum()
        return pulled if distinct else pulled.possibly

    def originals(self, wanted: Mask) -> tuple[Mask, np.ndarray]:
        """The originals of the `wanted` elements, and the flat index of one copy of each."""
        # What is not wanted lands in a spare slot at the end. Of several copies, the first stays.
        places = np.where(wanted.bits(self.target), self.index, -1).ravel()
        chosen = np.full(math.prod(self.source) + 1, -1, np.int32)
        chosen[places[::-1]] = ids(places.shape)[::-1]
        chosen = chosen[:-1].reshape(self.source)
        back = Copies(self.target, self.source, lambda: chosen, False)
        return Mask.of(*back.move_cases(wanted, False)), chosen

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        return ids(self.source), self.index


@dataclasses.dataclass(frozen=True)
class BoxCopies(Copies):
    """Copies of one box of elements, as in a slice or a concatenation.

    It moves facts without numbering the elements, and axes of size 1 stay so where they can.

    Attributes:
        read: The box in the operand. Its ranges may fall.
        written: Where those elements land.
    """

    read: Box
    written: Box

    def move(self, array: np.ndarray, fill: object) -> np.ndarray:
        rank = len(self.source)
        sizes = zip(self.read, array.shape, strict=False)
        part = np.asarray(array[tuple(slice(None) if n == 1 else as_slice(r) for r, n in sizes)])
        spans = [len(r) == n for r, n in zip(self.written, self.target, strict=True)]
        if all(spans):
            return part
        shape = [part.shape[i] if spans[i] else self.target[i] for i in range(rank)]
        moved = np.full((*shape, *array.shape[rank:]), fill, array.dtype)
        pairs = zip(spans, self.written, strict=True)
        moved[tuple(slice(None) if whole else as_slice(r) for whole, r in pairs)] = part
        return moved

    def pull(self, wanted: Mask) -> Mask:
        pairs = zip(self.read, self.written, strict=True)
        rising = [(r, w) if r.step > 0 else (r[::-1], w[::-1]) for r, w in pairs]
        written, read = (tuple(pair[i] for pair in rising) for i in (0, 1))
        back = BoxCopies(self.target, self.source, self.find, False, read, written)
        return wanted and Mask.of(*back.move_cases(wanted, False))

    def landing(self, box: Box) -> Box:
        """Where a part of the box that is read lands."""
        return tuple(
            written[read.index(part[0]) :: part.step // read.step if part[1:] else 1][: len(part)]
            for part, read, written in zip(box, self.read, self.written, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class AxisCopies(Copies):
    """Copies along whole axes, as in a transpose, a reshape or a broadcast.

    It moves facts without numbering the elements, and axes of size 1 stay so where they can.

    Attributes:
        groups: Pairs of the operand's axes and the result's that hold the same elements in the same
            order. The other axes have size 1 in the operand.
    """

    groups: Sequence[tuple[Sequence[int], Sequence[int]]]

    def move(self, array: Any, fill: object) -> Any:
        rank, xp = len(self.source), jnp if isinstance(array, jax.Array) else np
        before, after = list(array.shape), [1] * len(self.target) + list(array.shape[rank:])
        for ours, theirs in self.groups:
            if any(array.shape[axis] > 1 for axis in ours):
                for shape, full, axes in (before, self.source, ours), (after, self.target, theirs):
                    for axis in axes:
                        shape[axis] = full[axis]
        read, written = ([a for group in self.groups for a in group[side]] for side in (0, 1))
        read += [axis for axis in range(len(before)) if axis not in read]
        written += [axis for axis in range(len(after)) if axis not in written]
        moved = xp.broadcast_to(array, before).transpose(read).reshape([after[a] for a in written])
        return moved.transpose(np.argsort(written).tolist())

    def pull(self, wanted: Mask) -> Mask:
        if wanted.key is not None:
            return super().pull(wanted)
        kept = {axis for _, theirs in self.groups for axis in theirs}
        table: Any = ranked(wanted.table, len(self.target) + 1)
        table = table.any(tuple(set(range(len(self.target))) - kept), keepdims=True)
        back = [(theirs, ours) for ours, theirs in self.groups]
        return Mask.of(AxisCopies(self.target, self.source, self.find, True, back).move(table, 0))


Link = Axes | Copies


def along(link: Link, marks: Any) -> Any:
    """Gives each element of the result the largest mark of those that it draws on, or else zero."""
    xp: Any = jnp if isinstance(marks, jax.Array) else np
    if isinstance(link, Axes):
        mixed = tuple(i for i, axis in enumerate(link.kept) if axis is None)
        places = [axis for axis in link.kept if axis is not None]
        kept = xp.asarray(marks.max(mixed, initial=marks.dtype.type(0)))
        new = tuple(set(range(len(link.target))) - set(places))
        return xp.expand_dims(kept.transpose(np.argsort(places)), new)
    if xp is np:
        return compress(np.asarray(link.move(np.asarray(marks), 0)))
    if isinstance(link, AxisCopies):
        return link.move(marks, 0)
    flat = jnp.broadcast_to(marks, link.source).ravel()
    return jnp.concatenate([flat, jnp.zeros(1, flat.dtype)])[link.index]
