"""Applies the steps of a `jh.at` edit to one execution."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._base import pytree
from ..._interpreter import any_sharding, as_index, nan_unless, spec_of, take_row
from ..._runtime import conform
from ..indices.address import Address, Block, clip, every, is_known, merge_axes
from .arrays import where, with_rank
from .rounding import checked_step


@pytree
class Combine:
    """`.set`, `.add` or `.multiply`, with an address and a value for each leaf.

    Attributes:
        in_range: If it is given and false, the addressed part of every execution becomes NaN.
        rounded_site: The site, if the host would go on with the result in 64 bits.
    """

    addresses: list[Address]
    values: list[Any]
    op: str = jax.tree.static()
    in_range: Any = None
    rounded_site: str = jax.tree.static(default="")

    def reads(self, axis: int) -> bool:
        """Whether it matters where an execution is on a leading axis."""
        return any(
            a.restricts(axis) or with_rank(v, len(a.dims)).shape[a.dims.index(axis)] != 1
            for a, v in zip(self.addresses, self.values, strict=True)
        )

    def __call__(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]:
        outs = self._apply(leaves, position)
        if not self.rounded_site:
            return outs
        operands = self._apply([jnp.full_like(x, self.op == "multiply") for x in leaves], position)
        check = functools.partial(checked_step, self.rounded_site, _OPS[self.op])
        return list(map(check, leaves, operands, outs))

    def _apply(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]:
        combine = functools.partial(_combine, self.op)
        return [
            any_sharding(combine, functools.partial(spec_of, x), x, *own, position, self.in_range)
            for x, *own in zip(leaves, self.addresses, self.values, strict=True)
        ]


def _combine(
    op: str, x: Any, address: Address, value: Any, position: Sequence[Any], in_range: Any = None
) -> Any:
    taken, places = address.locate(position)
    if is_known(taken, False) or 0 in (*x.shape, *value.shape, *address.block):
        return x
    if address.lookup and address.searches(position):
        first = address.dims.index(Block(0))
        value = merge_axes(with_rank(value, len(address.dims)), first, address.owned_shape)
        operands = address.flattened(), value, [as_index(i) for i in position]
        return address.lookup.visit(position, functools.partial(_combine_some, op), operands, x)
    if not address.block and is_known(hit := every([taken, address.hits(position)]), False):
        return x
    if value.ndim or address.block:
        value = with_rank(value, len(address.dims))
        for i, dim in reversed(list(enumerate(address.dims))):
            if not isinstance(dim, Block) and dim < address.leading:
                value = take_row(value, clip(places.get(dim, 0), value.shape[i]), i)
    if address.block:
        return _combine_block(op, x, address, value, position, taken)
    part = address.shared_part()
    old = address.read(x, part)
    new = where(hit, value, old) if op == "set" else _OPS[op](old, _or_neutral(op, hit, value))
    if in_range is not None:
        part, (new,) = address.clipped(part), nan_unless(in_range, [new], only_scales=True)
    return address.write(x, part, new)


def _combine_some(op: str, operands: Any, x: Any, entries: Any) -> Any:
    address, value, position = operands
    if value.shape[axis := address.dims.index(Block(0))] > 1:
        value = jnp.take(value, entries, axis, mode="clip")
    return conform(_combine(op, x, address.only(entries), value, position), jax.typeof(x))


_OPS: dict[str, Callable[[Any, Any], Any]] = {"add": operator.add, "multiply": operator.mul}


def _or_neutral(op: str, hit: Any, value: Any) -> Any:
    return where(hit, value, jnp.full_like(value, op == "multiply"))


def _combine_block(
    op: str, x: Any, address: Address, value: Any, position: Sequence[Any], taken: Any
) -> Any:
    """With index arrays, several elements of the block may address one element of `x`."""
    part = {axis: address.over_block(axis) for axis in address.value_axes}
    named = (address.over_block(a) == i for a, i in enumerate(position) if a in address.arrays)
    hits = every([taken, *named, address.in_range(part)])
    if is_known(hits, False):
        return x
    count = math.prod(address.block)
    hits = jnp.broadcast_to(hits, (count,))

    # The value becomes [count or 1, *slices], and x becomes [*indexed axes, *slices].
    dims = [dim for dim in address.dims if isinstance(dim, Block) or dim >= address.leading]
    block_axes = [i for i, dim in enumerate(dims) if isinstance(dim, Block)]
    value = jnp.moveaxis(value, block_axes, range(len(block_axes)))
    rest = value.shape[len(block_axes) :]
    if all(n == 1 for n in value.shape[: len(block_axes)]):
        value = value.reshape(1, *rest)
    else:
        value = jnp.broadcast_to(value, address.block + rest).reshape(count, *rest)
    axes = [axis - address.leading for axis in part]
    view = jnp.moveaxis(x[address.value_index({})], axes, range(len(axes)))
    shape = view.shape[: len(axes)]
    index = tuple(address.clipped(part).values())

    if op == "set":
        last = _scatter("max", jnp.full(shape, -1), index, jnp.where(hits, jnp.arange(count), -1))
        view = where(last >= 0, value[clip(last, len(value))], view)
    else:
        value = _or_neutral(op, hits, jnp.broadcast_to(value, (count, *rest)))
        view = _OPS[op](view, _TOTALS[op](shape, index, value))
    view = jnp.moveaxis(view, range(len(axes)), axes)
    sliced = any(s is not None and s != (None, None, None) for s in address.slices)
    return x.at[address.value_index({})].set(view) if sliced else view


def _scatter(op: str, into: Any, index: tuple[Any, ...], values: Any) -> Any:
    if not index:
        return getattr(into[None].at[np.zeros(len(values), np.int32)], op)(values)[0]
    return getattr(into.at[index], op)(values)


def _sums(shape: tuple[int, ...], index: tuple[Any, ...], values: Any) -> Any:
    return _scatter("add", jnp.zeros(shape + values.shape[1:], values.dtype), index, values)


def _products(shape: tuple[int, ...], index: tuple[Any, ...], values: Any) -> Any:
    """As a scatter would give them, but JAX cannot differentiate one that multiplies."""
    if not index:
        return values.prod(0, dtype=values.dtype)
    slots = jnp.ravel_multi_index(index, shape, mode="clip")
    order = jnp.argsort(slots)

    def extend(a: Any, b: Any) -> Any:
        return b[0], where(a[0] == b[0], a[1] * b[1], b[1])

    _, running = lax.associative_scan(extend, (slots[order], values[order]))
    last = (
        jnp.full(math.prod(shape), -1).at[slots[order]].max(jnp.arange(len(values))).reshape(shape)
    )
    return _or_neutral("multiply", last >= 0, running[clip(last, len(values))])


_TOTALS = {"add": _sums, "multiply": _products}


@pytree
class Map:
    """`.map`, with an address for each leaf. They agree on the leading axes."""

    addresses: list[Address]
    fn: Callable[[list[Any]], list[Any]]

    def reads(self, axis: int) -> bool:
        return any(address.restricts(axis) for address in self.addresses)

    def __call__(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]:
        if not leaves or not self.addresses[0].entries:
            return list(leaves)
        first = self.addresses[0]
        # Traced rows take a loop of unknown length, in which `fn` could have no gradient.
        if first.lookup and first.lookup.groups and first.searches(position):
            flat = Map([address.flattened() for address in self.addresses], self.fn)

            def some(_: None, leaves: list[Any], entries: Any) -> list[Any]:
                addresses = [address.only(entries) for address in flat.addresses]
                return Map(addresses, self.fn)(leaves, position)

            return first.lookup.visit(position, some, None, list(leaves))
        hits = every([first.locate(position)[0], first.hits(position)])
        parts = [address.entry_parts() for address in self.addresses]
        leaves = list(leaves)
        if isinstance(hits, jax.Array):
            entries = (jnp.broadcast_to(hits, (first.entries,)), parts)
            if first.entries == 1:
                return self._entry_if(leaves, jax.tree.map(operator.itemgetter(0), entries))
            return lax.scan(lambda xs, entry: (self._entry_if(xs, entry), None), leaves, entries)[0]
        for i in np.flatnonzero(np.broadcast_to(hits, (first.entries,))):
            leaves = self._entry(jax.tree.map(operator.itemgetter(i), parts), leaves)
        return leaves

    def _entry_if(self, leaves: list[Any], entry: Any) -> list[Any]:
        # A real branch, so that sows and NaN gradients in `fn` count only where it applies.
        hit, parts = entry
        with _jax.marked(_jax.OUR_COND):
            return lax.cond(hit, functools.partial(self._entry, parts), lambda xs: xs, leaves)

    def _entry(self, parts: list[dict[int, Any]], leaves: list[Any]) -> list[Any]:
        triples = list(zip(self.addresses, leaves, parts, strict=True))
        new = self.fn([address.read(x, part) for address, x, part in triples])
        return [a.write(x, part, y) for (a, x, part), y in zip(triples, new, strict=True)]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unfit:
    """A step that does not fit one kind of execution. That is an error only if it addresses one."""

    problem: str
    addresses: tuple[Address, ...] = ()

    def reads(self, axis: int) -> bool:
        return False

    def __call__(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]:
        return list(leaves)
