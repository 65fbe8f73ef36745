"""Counts the executions of one site in a program, to give the axes along which they are stacked.

Within a body, executions and inner loops are concatenated along one axis, a row for each
execution. A loop puts its own axis in front, and a loop body with a single execution adds no axis.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

# An int, a symbolic dimension, or None for a size that depends on data.
Size = Any


class Group(NamedTuple):
    """Executions that could be stacked: their kind, their lanes, and their axes within one row."""

    kind: Hashable
    lanes: tuple[Size, ...] = ()
    inner: tuple[Size, ...] = ()


class Stretch(NamedTuple):
    """Neighbouring rows that are alike.

    Attributes:
        groups: What each of the rows holds, or may hold if there are several and no `inside`.
        inside: The stretches along the next axis, if it has several groups.
    """

    rows: Size
    groups: frozenset[Group]
    inside: tuple["Stretch", ...] = ()


class Extent(NamedTuple):
    """How a stretch of program lays out its executions.

    Attributes:
        rows: How far it moves along the axis of the body around it.
        filled: Whether each of those rows is sure to run.
        inner: The further axes of a row. More than one shape means that rows disagree.
        most: How many executions there can be: 0, 1, or 2 for several.
        looped: Whether it holds a loop.
        reverse: Whether it holds a loop that runs against index order.
        spread: The lane sizes over which a number of rows that depends on data may differ.
        stretches: Which kinds of execution are in which rows.
    """

    rows: Size = 0
    filled: bool = True
    inner: frozenset[tuple[Size, ...]] = frozenset()
    most: int = 0
    looped: bool = False
    reverse: bool = False
    spread: tuple[Size, ...] = ()
    stretches: tuple[Stretch, ...] = ()

    @property
    def groups(self) -> dict[Group, Size]:
        """How many rows each group has, in program order."""
        counts: dict[Group, Size] = {}
        for rows, groups, inside in self.stretches:
            is_sure = self.filled and (len(groups) == 1 or inside)
            counts.update((g, _sum(counts.get(g, 0), rows if is_sure else None)) for g in groups)
        return counts

    @property
    def single(self) -> bool:
        """Whether a loop with this body adds no axis besides its own."""
        return self.most <= 1 and not self.looped

    @property
    def size(self) -> Size:
        return self.rows if self.filled else None

    @property
    def shape(self) -> tuple[Size, ...]:
        """All the axes. Meaningful only if the rows agree."""
        return (self.size, *next(iter(self.inner), ()))

    def then(self, other: "Extent") -> "Extent":
        """This, followed by `other`."""
        before, after = self.stretches, other.stretches
        if before and after and before[-1][1:] == after[0][1:]:
            merged = Stretch(_sum(before[-1].rows, after[0].rows), *after[0][1:])
            before, after = (*before[:-1], merged), after[1:]
        most = min(self.most + other.most, 2)
        return self._join(other, _sum(self.rows, other.rows), most, before + after)

    def either(self, other: "Extent") -> "Extent":
        """This or `other`, as data decides."""
        rows = self.rows if self.rows == other.rows else None
        stretches = self.stretches
        if stretches != other.stretches:
            stretches = (Stretch(rows, frozenset([*self.groups, *other.groups])),)
        return self._join(other, rows, max(self.most, other.most), stretches)

    def repeated(self, length: Size, reverse: bool = False) -> "Extent":
        """A loop with this body."""
        counts = self.groups
        groups = (g if self.single else g._replace(inner=(n, *g.inner)) for g, n in counts.items())
        inside = self.stretches if len(counts) > 1 and not self.single else ()
        return Extent(
            rows=length,
            filled=length is not None and (self.filled or not self.single),
            inner=self.inner if self.single else frozenset((self.size, *s) for s in self.inner),
            most=0 if length == 0 else 2 * min(self.most, 1),
            looped=True,
            reverse=reverse or self.reverse,
            stretches=(Stretch(length, frozenset(groups), inside),),
        )

    def mapped(self, size: Size) -> "Extent":
        """This, on each of `size` lanes."""
        stretches = (
            s._replace(groups=frozenset(g._replace(lanes=(size, *g.lanes)) for g in s.groups))
            for s in self.stretches
        )
        spread = (size, *self.spread) if self.rows is None else self.spread
        return self._replace(spread=spread, stretches=tuple(stretches))

    def _join(self, other: "Extent", rows: Size, most: int, stretches: Any) -> "Extent":
        return Extent(
            rows=rows,
            filled=rows is not None and self.filled and other.filled,
            inner=self.inner | other.inner,
            most=most,
            looped=self.looped or other.looped,
            reverse=self.reverse or other.reverse,
            spread=max(self.spread, other.spread, key=len),
            stretches=stretches,
        )


def _sum(a: Size, b: Size) -> Size:
    return None if a is None or b is None else a + b


def kinds_in(
    stretches: Sequence[Stretch], wanted: Sequence[Callable[[range], bool]], start: Size = 0
) -> set[Hashable]:
    """The kinds that may be in some rows. For each axis, `wanted` says if a range holds any."""
    kinds: set[Hashable] = set()
    for rows, groups, inside in stretches:
        stop = _sum(start, rows)
        is_placed = isinstance(start, int) and isinstance(stop, int)
        if not (wanted and is_placed) or wanted[0](range(start, stop)):
            kinds |= kinds_in(inside, wanted[1:]) if inside else {g.kind for g in groups}
        start = stop
    return kinds


NEVER = Extent()


@functools.lru_cache(maxsize=1024)
def once(kind: Hashable) -> Extent:
    stretches = (Stretch(1, frozenset([Group(kind)])),)
    return Extent(rows=1, inner=frozenset({()}), most=1, stretches=stretches)


ONCE = once(None)
