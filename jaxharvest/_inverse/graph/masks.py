"""Sets of an array's elements, known at trace time.

A set may depend on a traced predicate: `where(p, a, b)` holds elements of `a` exactly where `p` is
true. So a set lists its members for each *case*, which is a value of one variable, its *key*. Most
sets have one case and no key.

Axes along which nothing changes have size 1, so a batch costs no more to plan than one example.
"""

import dataclasses
import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]
# Evenly spaced indices along each axis.
Box = tuple[range, ...]


class TangledError(Exception):
    """A set would depend on two traced predicates, or on two elements of one."""


def compress(array: np.ndarray, keep_last: bool = False) -> np.ndarray:
    """The smallest array that broadcasts to this one."""
    for axis in range(array.ndim - keep_last):
        if array.shape[axis] > 1:
            first = array[(slice(None),) * axis + (slice(1),)]
            if not array.strides[axis] or (array == first).all():
                array = first
    return array


_shared: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()
# Arrays with more elements than this are worth some time to save their memory.
LARGE = 2**16


def shared(array: np.ndarray) -> np.ndarray:
    """An equal, read-only array, stored once if it is large. Layers repeat the same masks."""
    if array.size <= LARGE:
        return array
    digest = hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).digest()
    return _shared.setdefault((array.shape, array.dtype, digest), array)


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step)


def ranked(array: np.ndarray, rank: int) -> np.ndarray:
    """Adds leading axes of size 1, up to this rank."""
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


NOWHERE = np.array(-1)


@dataclasses.dataclass(frozen=True, eq=False)
class Cases:
    """An array that depends on at most one element of `key` for each of its own.

    Attributes:
        table: Its values, with one more axis at the end, for the key's value.
        key: A boolean or small integer variable.
        at: For each element, the flat index of the key's element that decides it, or -1.
    """

    table: np.ndarray
    key: Any = None
    at: np.ndarray = dataclasses.field(default_factory=lambda: NOWHERE)

    @classmethod
    def of(cls, table: np.ndarray, key: Any = None, at: np.ndarray = NOWHERE) -> Self:
        """The canonical form, which has no key if no element depends on it."""
        if table.shape[-1] > 1:
            depends = (table != table[..., :1]).any(-1)
            if depends.any():
                return cls(compress(table, True), key, compress(np.where(depends, at, -1)))
        return cls(compress(table[..., :1], True))

    @classmethod
    def combine(cls, f: Callable[..., np.ndarray], *operands: "Cases") -> Self:
        """Applies an elementwise function, case by case."""
        key, at = None, NOWHERE
        for operand in operands:
            if operand.key is not None:
                other = key is not None and key is not operand.key
                if other or ((at != operand.at) & (np.minimum(at, operand.at) >= 0)).any():
                    raise TangledError
                key, at = operand.key, np.maximum(at, operand.at)
        return cls.of(f(*(operand.table for operand in operands)), key, at)


class Mask(Cases):
    """A set of elements. It is true if it may have any."""

    @staticmethod
    def where(bits: Any) -> "Mask":
        return Mask.of(np.array(bits, bool)[..., None])

    @classmethod
    def of(cls, table: np.ndarray, key: Any = None, at: np.ndarray = NOWHERE) -> "Mask":
        if not table.any():
            return NONE
        if table.all():
            return ALL
        mask = super().of(table, key, at)
        return mask if mask.table.size <= LARGE else Mask(shared(mask.table), mask.key, mask.at)

    def __bool__(self) -> bool:
        return self is not NONE

    def __and__(self, other: "Mask") -> "Mask":
        if self is ALL or other is NONE:
            return other
        return self if other is ALL or self is NONE else Mask.combine(np.logical_and, self, other)

    def __or__(self, other: "Mask") -> "Mask":
        if self is NONE or other is ALL:
            return other
        return self if other is NONE or self is ALL else Mask.combine(np.logical_or, self, other)

    def __invert__(self) -> "Mask":
        return Mask.of(~self.table, self.key, self.at)

    def __sub__(self, other: "Mask") -> "Mask":
        if other is NONE or self is NONE:
            return self
        return NONE if other is ALL or other is self else self & ~other

    def same(self, other: "Mask") -> bool:
        return not (self - other or other - self)

    @functools.cached_property
    def surely(self) -> "Mask":
        """The elements that are in the set in every case."""
        return self if self.key is None else Mask.where(self.table.all(-1))

    @functools.cached_property
    def possibly(self) -> "Mask":
        """The elements that are in the set in some case."""
        return self if self.key is None else Mask.where(self.table.any(-1))

    def bits(self, shape: Shape) -> np.ndarray:
        """Whether each element may be in the set."""
        return np.broadcast_to(self.possibly.table[..., 0], shape)

    def count(self, shape: Shape) -> int:
        return math.prod(shape) if self is ALL else int(self.bits(shape).sum())

    def array(self, read: Callable[[Any], Any]) -> Any:
        """A boolean array that broadcasts to the variable's shape. `read` gives the key's value."""
        if self.key is None:
            return self.table[..., 0]
        key = jnp.ravel(read(self.key))
        in_order = np.array_equal(self.at.ravel(), np.arange(key.size))
        case = key.reshape(self.at.shape) if in_order else key[np.maximum(self.at, 0)]
        result: Any = self.table[..., 0]
        for value in range(1, self.table.shape[-1]):
            result = jnp.where(case == value, self.table[..., value], result)
        return result

    def choose(self, read: Callable[[Any], Any], inside: Any, outside: Any) -> Any:
        """`jnp.where`, with the set for the condition. `read` gives the key's value."""
        return inside if self is ALL else jnp.where(self.array(read), inside, outside)


ALL, NONE = Mask(np.ones(1, bool)), Mask(np.zeros(1, bool))


def all_same(a: Sequence[Mask], b: Sequence[Mask]) -> bool:
    return all(x.same(y) for x, y in zip(a, b, strict=True))
