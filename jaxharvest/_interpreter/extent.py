"""The shape that a program gives to the executions of one site.

Within a body, executions and inner loops are concatenated along one axis, a row for each
execution. A loop puts its own axis in front, and a loop body with a single execution adds no axis.
"""

from typing import Any, NamedTuple

# An int, a symbolic dimension, or None for a size that depends on data.
Size = Any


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
    """

    rows: Size = 0
    filled: bool = True
    inner: frozenset[tuple[Size, ...]] = frozenset()
    most: int = 0
    looped: bool = False
    reverse: bool = False
    spread: tuple[Size, ...] = ()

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
        rows = None if self.rows is None or other.rows is None else self.rows + other.rows
        return self._join(other, rows, min(self.most + other.most, 2))

    def either(self, other: "Extent") -> "Extent":
        """This or `other`, as data decides."""
        rows = self.rows if self.rows == other.rows else None
        return self._join(other, rows, max(self.most, other.most))

    def repeated(self, length: Size, reverse: bool = False) -> "Extent":
        """A loop with this body."""
        return Extent(
            rows=length,
            filled=length is not None and (self.filled or not self.single),
            inner=self.inner if self.single else frozenset((self.size, *s) for s in self.inner),
            most=0 if length == 0 else 2 * min(self.most, 1),
            looped=True,
            reverse=reverse or self.reverse,
        )

    def mapped(self, size: Size) -> "Extent":
        """This, on each of `size` lanes."""
        return self._replace(spread=(size, *self.spread)) if self.rows is None else self

    def _join(self, other: "Extent", rows: Size, most: int) -> "Extent":
        return Extent(
            rows=rows,
            filled=rows is not None and self.filled and other.filled,
            inner=self.inner | other.inner,
            most=most,
            looped=self.looped or other.looped,
            reverse=self.reverse or other.reverse,
            spread=max(self.spread, other.spread, key=len),
        )


NEVER = Extent()
ONCE = Extent(rows=1, inner=frozenset({()}), most=1)
