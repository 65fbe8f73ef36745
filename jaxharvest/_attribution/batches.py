"""The tangents or cotangents of many slices at one variable, and their inner products."""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._interpreter import gathered
from .labels import Labels, compact, present

_MANY = 32  # More disjoint slices than this are not stacked just to take their products.


class Labelled(NamedTuple):
    """The tangents or cotangents of disjoint slices, in one array."""

    array: Any
    labels: Labels


@dataclasses.dataclass(frozen=True, eq=False)
class Stacked:
    """The tangent or cotangent of each of some slices, on a leading axis."""

    slices: tuple[int, ...]
    array: Any


@dataclasses.dataclass(frozen=True, eq=False)
class _Disjoint:
    """The same, where they do not overlap. Stacked, a layer's neurons would take gigabytes."""

    slices: tuple[int, ...]
    whole: Labelled

    @functools.cached_property
    def array(self) -> Any:
        labels = compact(self.whole.labels)
        masks = jnp.asarray(self.slices).reshape(-1, *[1] * labels.ndim) == labels[None]
        return jnp.where(masks, self.whole.array[None], 0)

    def products(self, other: "Batch", dtype: Any) -> jax.Array:
        labels = compact(self.whole.labels)
        own, others = gathered(self.whole.array)[None], gathered(other.array)
        wide = jnp.promote_types(own.dtype, dtype)
        pooled = tuple(axis for axis, n in enumerate(labels.shape, 1) if n == 1)
        terms = (own.astype(wide) * others.astype(wide)).real.sum(pooled).reshape(len(others), -1)
        rows = np.where(labels < 0, -1, np.searchsorted(self.slices, labels))
        return jax.ops.segment_sum(terms.T, rows.ravel(), len(self.slices))


Batch = Stacked | _Disjoint
Sum = collections.Counter[Batch]  # A sum of batches, each taken some number of times.
Pairs = collections.Counter[tuple[Batch, Batch]]  # A sum of products of tangents and cotangents.


def apart(one: Labelled) -> Sum:
    slices = present(one.labels)
    return collections.Counter([_Disjoint(slices, one)] if slices else [])


def added(one: Sum, slices: tuple[int, ...], aval: Any) -> Any:
    """A sum as one stack of these slices."""
    arrays = [batch.array if n == 1 else float(n) * batch.array for batch, n in one.items()]
    if sum((batch.slices for batch in one), ()) == slices:
        return jnp.concatenate(arrays)
    total = jnp.broadcast_to(jnp.zeros_like(aval)[None], (len(slices), *aval.shape))
    rows = {label: row for row, label in enumerate(slices)}
    for batch, array in zip(one, arrays, strict=True):
        if batch.slices == slices:
            total += array
        else:
            total = total.at[np.array([rows[i] for i in batch.slices])].add(array)
    return total


def products(pairs: Pairs, total: jax.Array) -> jax.Array:
    """Adds the inner products of each pair of batches to a matrix of senders by receivers."""
    stacked: Pairs = collections.Counter()
    for (dot, bar), count in pairs.items():
        larger = max(dot, bar, key=lambda batch: isinstance(batch, _Disjoint) * len(batch.slices))
        if isinstance(larger, _Disjoint) and len(larger.slices) > _MANY:
            block = larger.products(bar if larger is dot else dot, total.dtype)
            block = float(count) * (block if larger is dot else block.T)
            total = total.at[np.ix_(dot.slices, bar.slices)].add(block)
        else:
            stacked[dot, bar] = count
    for sides in _connected(stacked):  # One matrix product for each.
        counts = np.array([[stacked[a, b] for b in sides[1]] for a in sides[0]], total.dtype)
        for axis, side in enumerate(sides):
            counts = counts.repeat([len(batch.slices) for batch in side], axis)
        dots, bars = (
            jnp.concatenate([gathered(b.array).reshape(len(b.slices), -1) for b in side])
            for side in sides
        )
        wide = jnp.promote_types(dots.dtype, total.dtype)
        block = jnp.inner(dots, bars, precision="highest", preferred_element_type=wide).real
        places = np.ix_(*([i for batch in side for i in batch.slices] for side in sides))
        total = total.at[places].add(jnp.where(counts > 0, counts * block, 0))
    return total


def _connected(pairs: Pairs) -> list[tuple[list[Batch], list[Batch]]]:
    """The tangents and the cotangents of each group of batches that pairs link."""
    groups: dict[Batch, list[Batch]] = {}
    for pair in pairs:
        first, second = (groups.setdefault(batch, [batch]) for batch in pair)
        if first is not second:
            first += second
            groups.update(dict.fromkeys(second, first))
    tangents = {dot for dot, _ in pairs}
    return [
        ([b for b in group if b in tangents], [b for b in group if b not in tangents])
        for group in {id(group): group for group in groups.values()}.values()
    ]
