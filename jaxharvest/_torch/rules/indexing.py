"""Gathers and scatters.

PyTorch raises for an index that is out of range, where JAX would clamp it or drop the write. We
raise if the index is known. Otherwise the floats that it reads or writes are NaN, and a result of
integers raises when the program runs.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import torch
from jax import lax

from ..._base import caller
from ..._frameworks import folders
from ..._interpreter import Check, has_nan, require
from ..arrays import RefusedError
from ..tensors import Tensor, TensorLayout, TensorValues, known
from .table import aten, rewrite, rule

_BY_TUPLE = (aten.index, aten.index_put)
_ALONG_AXIS = (aten.index_select, aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)


def _ranges(op: Any, args: Any) -> Iterator[tuple[Tensor, int, int]]:
    """Each index of an operation, with its least value and the size of its axis."""
    if op.overloadpacket is aten.embedding:
        yield args[1], 0, args[0].shape[0]
    elif op.overloadpacket in _ALONG_AXIS:
        yield args[2], 0, args[0].shape[args[1]] if args[0].ndim else 1
    elif op.overloadpacket in _BY_TUPLE:
        pairs = zip(args[1], args[0].shape, strict=False)
        yield from ((index, -size, size) for index, size in pairs if index is not None)


def check_indices(op: Any, args: Any) -> Iterator[Callable[[], Check]]:
    """Raises for an index that misses. If it gives NaN instead, yields its check."""
    for index, low, size in _ranges(op, args):
        message = f"`{op._schema.name}` has an index that is out of range for a size of {size}"
        if (values := known(index)) is not None:
            if (wrong := values[(values < low) | (values >= size)]).numel():
                raise RefusedError(f"{message}: {wrong[0].item()}. Check the input.")
        elif index.cell.root.limit > size:
            message = f"{message}, at {caller(folders())}. Check the input."
            check = functools.partial(_in_range, index.jax(), low, size, message)
            if has_nan([args[0].jax()]):
                yield check
            else:
                require(check())


def _in_range(index: Any, low: int, size: int, message: str) -> Check:
    return Check((low <= index) & (index < size), message)


@rewrite(aten._is_all_true)
def _passes(x: Tensor) -> Any:
    """Libraries ask this before they raise. If it is traced, the program raises when it runs."""
    if known(x) is not None:
        return x.all()
    require(
        Check(x.jax(), f"A check of PyTorch's failed, at {caller(folders())}. Check the input.")
    )
    return torch.tensor(True)


def _read(x: Any, index: Any, wraps: bool = False) -> Any:
    return x.at[index].get(mode="fill", wrap_negative_indices=wraps)


def _write(x: Any, index: Any, values: Any, how: str, wraps: bool = False) -> Any:
    values = jnp.asarray(values, x.dtype)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        pairs = ((i, n) for i, n in zip(index, x.shape, strict=False) if not isinstance(i, slice))
        oks = (((-n * wraps <= i) & (i < n)).all() for i, n in pairs)
        values = jnp.where(functools.reduce(operator.and_, oks, True), values, jnp.nan)
    return getattr(x.at[index], how)(values, mode="clip")


@rule(aten.embedding)
def _embedding(
    out: TensorLayout, table: Any, ids: Any, padding: int, by_frequency: bool, _: Any
) -> Any:
    if by_frequency:
        raise RefusedError("JAX has no gradient for `scale_grad_by_freq`. Turn that option off.")
    rows = _read(table, ids)
    if padding < 0:
        return rows
    return jnp.where((ids == padding)[..., None], lax.stop_gradient(rows), rows)


@rewrite(aten.embedding_bag.padding_idx)
def _embedding_bag(table: Any, ids: Any, starts: Any, by_frequency: bool, *options: Any) -> Any:
    mode, _, scales, has_end, padding = options
    rows = aten.embedding(table, ids, -1, by_frequency)
    rows = rows if scales is None else rows * scales[:, None]
    count = len(starts) - has_end
    bags = torch.searchsorted(starts, torch.arange(len(ids)), right=True) - 1
    if padding is not None:  # It goes to one more bag, which is dropped.
        bags = torch.where(ids == padding % len(table), count, bags)
    how, index = ("sum", "mean", "amax")[mode], bags[:, None].expand_as(rows)
    empty = rows.new_zeros(count + 1, rows.shape[1])
    unused = TensorValues(
        RefusedError("it reads a private result of `torch.embedding_bag`. Use the first.")
    )
    out = empty.scatter_reduce(0, index, rows, how, include_self=False)[:count]
    return out, *(Tensor(unused, TensorLayout.of(bags)) for _ in range(3))


@rule(aten.index_select)
def _index_select(out: TensorLayout, x: Any, dim: int, index: Any) -> Any:
    x = jnp.atleast_1d(x)
    return _read(x, (*[slice(None)] * (dim % x.ndim), index)).reshape(out.shape)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(indices: Any) -> list[Any]:
    return [j for i in indices for j in (i.nonzero().unbind(1) if _is_mask(i) else [i])]


@rewrite(aten.index, aten._unsafe_index)
def _index_by_masks(x: Any, indices: Any) -> Any:
    return aten.index(x, _without_masks(indices)) if any(map(_is_mask, indices)) else NotImplemented


@rewrite(aten.index_put)
def _put_by_masks(x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    (axis, mask), *others = ((n, i) for n, i in enumerate(indices) if i is not None)
    after = x.ndim - axis - mask.ndim
    if others or values.shape[: max(values.ndim - after, 0)].numel() != 1:
        return aten.index_put(x, _without_masks(indices), values, accumulate)
    # Each chosen element gets the same values, so it does not matter how many there are.
    values = values.reshape(values.shape[max(values.ndim - after, 0) :]).to(x.dtype)
    mask = mask.bool().reshape(*mask.shape, *[1] * after)
    return torch.where(mask, x + values if accumulate else values, x)


def _slices(indices: Any) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


rule(aten.index, aten._unsafe_index)(lambda out, x, indices: _read(x, _slices(indices), True))


@rule(aten.index_put)
def _index_put(out: TensorLayout, x: Any, indices: Any, values: Any, accumulate: bool) -> Any:
    return _write(x, _slices(indices), values, "add" if accumulate else "set", True)


def _along(dim: int, index: Any) -> tuple[Any, ...]:
    grid = list(jnp.indices(index.shape, sparse=True))
    grid[dim] = index
    return tuple(grid)


@rule(aten.gather)
def _gather(out: TensorLayout, x: Any, dim: int, index: Any, **_: Any) -> Any:
    if not index.size:
        return jnp.zeros(out.shape)
    x, index = jnp.atleast_1d(x, index)
    x = x[tuple(slice(None if i == dim % x.ndim else n) for i, n in enumerate(index.shape))]
    return jnp.take_along_axis(x, index, dim, wrap_negative_indices=False).reshape(out.shape)


@rule(aten.scatter)
def _scatter(
    out: TensorLayout, x: Any, dim: int, index: Any, source: Any, reduce: str = "set"
) -> Any:
    if not index.size:
        return x
    x, index = jnp.atleast_1d(x, index)
    source = source[tuple(map(slice, index.shape))] if jnp.ndim(source) else source
    return _write(x, _along(dim, index), source, reduce).reshape(out.shape)


rule(aten.scatter_add)(lambda out, *args: _scatter(out, *args, "add"))


@rule(aten.scatter_reduce)
def _scatter_reduce(
    out: TensorLayout,
    x: Any,
    dim: int,
    index: Any,
    source: Any,
    how: str,
    include_self: bool = True,
) -> Any:
    method = dict(sum="add", mean="add", prod="multiply", amax="max", amin="min")[how]
    if not include_self:  # Starts from a value that changes nothing.
        ends = (jnp.finfo if out.dtype.is_floating_point else jnp.iinfo)(x.dtype)
        start = dict(add=0, multiply=1, max=ends.min, min=ends.max)[method]
        x = _scatter(out, x, dim, index, start)
    total = _scatter(out, x, dim, index, source, method)
    if how != "mean":
        return total
    counts = _scatter(out, jnp.full_like(x, include_self), dim, index, 1, "add").clip(1)
    return total / counts if out.dtype.is_floating_point else total // counts


@rule(aten.repeat_interleave.Tensor)
def _repeat(out: TensorLayout, counts: Any, output_size: int) -> Any:
    return jnp.repeat(jnp.arange(counts.size), counts, total_repeat_length=output_size)


@rewrite(aten.one_hot)
def _one_hot(x: Any, count: int = -1) -> Any:
    return (x[..., None] == torch.arange(int(x.max()) + 1 if count < 0 else count)).long()
