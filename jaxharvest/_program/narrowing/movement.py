"""Rules for primitives that move elements: each maps a result's indices to an operand's."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from .emitter import Emitter, Piece, Plan, as_int32, positions
from .parts import (
    MOST_LISTED,
    Indices,
    Need,
    Part,
    Traced,
    affine,
    clipped,
    compact,
    is_static,
    join,
    shape_of,
    size_of,
    whole,
    with_axis,
)
from .starts import Starts


def _copies(eqn: Any, results: Sequence[Any], parts: Sequence[Need]) -> Plan:
    """These parts of the results are copies of those parts of the first operand."""

    def emit(emitter: Emitter, x: Piece, *_: Piece) -> list[Piece | None]:
        copies = [emitter.piece(x, part) for part in parts]
        return [
            copy and Piece(lax.reshape(copy.array, shape_of(result)), result)
            for copy, result in zip(copies, results, strict=True)
        ]

    x, *indices = (whole(v.aval) for v in eqn.invars)
    return Plan([join(parts, x), *indices], emit)


def _slice(eqn: Any, needs: Sequence[Part], _: Starts) -> Plan:
    starts = map(int, eqn.params["start_indices"])
    strides = map(int, eqn.params["strides"] or [1] * len(needs[0]))
    return _copies(eqn, needs, [tuple(map(affine, needs[0], strides, starts))])


def _dynamic_slice(eqn: Any, needs: Sequence[Part], starts: Starts) -> Plan | None:
    (x, *indices), part, read = eqn.invars, list(needs[0]), []
    for axis, size in enumerate(eqn.outvars[0].aval.shape):
        start = clipped(starts(indices[axis])[()], x.aval.shape[axis] - size)
        if type(start) is Traced:
            part[axis] = part[axis] if is_static(part[axis]) else range(size)
            if len(part[axis]) > MOST_LISTED:
                return None
        read.append(affine(part[axis], 1, start))
    return _copies(eqn, [tuple(part)], [tuple(read)])


def _rev(eqn: Any, needs: Sequence[Part], _: Starts) -> Plan:
    part = list(needs[0])
    for axis in eqn.params["dimensions"]:
        part[axis] = affine(part[axis], -1, eqn.outvars[0].aval.shape[axis] - 1)
    return _copies(eqn, needs, [tuple(part)])


def _split(eqn: Any, needs: Sequence[Need], _: Starts) -> Plan:
    axis, starts = eqn.params["axis"], itertools.accumulate(eqn.params["sizes"], initial=0)
    parts = [
        need and with_axis(need, axis, affine(need[axis], 1, int(start)))
        for need, start in zip(needs, starts, strict=False)
    ]
    return _copies(eqn, needs, parts)


def _unstack(eqn: Any, needs: Sequence[Need], _: Starts) -> Plan:
    axis = eqn.params["axis"]
    parts = [
        None if need is None else (*need[:axis], range(i, i + 1), *need[axis:])
        for i, need in enumerate(needs)
    ]
    return _copies(eqn, needs, parts)


def _concatenate(eqn: Any, needs: Sequence[Part], _: Starts) -> Plan:
    """Also `stack`, whose operands lack the axis."""
    is_stack = eqn.primitive is lax.stack_p
    axis, [part] = eqn.params["axis" if is_stack else "dimension"], needs
    if not is_static(part[axis]):
        part = with_axis(part, axis, range(eqn.outvars[0].aval.shape[axis]))
    reads: list[Need] = []
    start, wanted = 0, part[axis]
    for operand in eqn.invars:
        stop = start + (1 if is_stack else operand.aval.shape[axis])
        own = wanted[bisect.bisect_left(wanted, start) : bisect.bisect_left(wanted, stop)]
        axes = [] if is_stack else [affine(own, 1, -start)]
        reads.append(with_axis(part, axis, *axes) if own else None)
        start = stop

    def emit(emitter: Emitter, *operands: Piece) -> list[Piece]:
        read = [emitter.take(x, r) for x, r in zip(operands, reads, strict=True) if r is not None]
        return [Piece(eqn.primitive.bind(*read, **eqn.params), part)]

    return Plan(reads, emit)


def _reshape(eqn: Any, needs: Sequence[Part], _: Starts) -> Plan | None:
    """Also `squeeze`. A run of axes has the same flat indices before and after."""
    if eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None:
        return None
    old, new = eqn.invars[0].aval, eqn.outvars[0].aval
    read, part = whole(old), whole(new)
    flat_read: Part = ()
    flat_part: Part = ()
    for before, after in _runs(old.shape, new.shape):
        wanted = _ravel(needs[0][after], new.shape[after])
        found = _unravel(wanted, old.shape[before]) if wanted else None
        held = _ravel(found, old.shape[before]) if found else None
        if wanted and found and held:
            read = (*read[: before.start], *found, *read[before.stop :])
            part = (*part[: after.start], *needs[0][after], *part[after.stop :])
        else:
            held = wanted = range(math.prod(old.shape[before]))
        flat_read, flat_part = (*flat_read, held), (*flat_part, wanted)

    def emit(emitter: Emitter, operand: Piece) -> list[Piece]:
        x = emitter.take(operand, read)
        if flat_read != flat_part:
            x = emitter.take(Piece(lax.reshape(x, shape_of(flat_read)), flat_read), flat_part)
        return [Piece(lax.reshape(x, shape_of(part)), part)]

    return Plan([read], emit)


def _runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that have the same size, of more than 1, in two shapes."""
    i = j = 0
    while math.prod(old[i:]) > 1:
        i = next(a for a in range(i, len(old)) if old[a] > 1)
        j = next(a for a in range(j, len(new)) if new[a] > 1)
        m, n = i + 1, j + 1
        while excess := math.prod(old[i:m]) - math.prod(new[j:n]):
            m, n = (m, n + 1) if excess > 0 else (m + 1, n)
        yield slice(i, m), slice(j, n)
        i, j = m, n


def _ravel(part: Part, shape: Sequence[int]) -> Indices | None:
    """The flat indices of a part, unless they are too many to list or are sums of traced ones."""
    if len(part) == 1:
        return part[0]
    if size_of(part) == math.prod(shape):
        return range(size_of(part))
    if size_of(part) > MOST_LISTED or sum(not is_static(indices) for indices in part) > 1:
        return None
    flat: Indices = [0]
    for indices, n in zip(part, shape, strict=True):
        flat = [outer * n + i for outer in flat for i in indices]
    return compact(flat)


def _unravel(flat: Indices, shape: Sequence[int]) -> Part | None:
    """The least part that has these flat indices, if that is simple to find."""
    if len(shape) == 1:
        return (flat,)
    if len(flat) > MOST_LISTED or len(flat) == math.prod(shape) or not is_static(flat):
        return None
    return tuple(compact(np.unique(some).tolist()) for some in np.unravel_index(flat, shape))


def _gather(eqn: Any, needs: Sequence[Part], starts: Starts) -> Plan | None:
    """Reads only the windows at the indices, and then gathers at their places among those."""
    (operand, indices), numbers = eqn.invars, eqn.params["dimension_numbers"]
    shape, sizes, mode = operand.aval.shape, eqn.params["slice_sizes"], eqn.params["mode"]
    if mode == lax.GatherScatterMode.ONE_HOT:
        return None
    need, part = needs[0], list(whole(eqn.outvars[0].aval))
    batch = [axis for axis in range(len(part)) if axis not in numbers.offset_dims]
    for axis in batch:
        part[axis] = need[axis] if is_static(need[axis]) else part[axis]
    index_part = (*(part[axis] for axis in batch), range(indices.aval.shape[-1]))

    # The columns of the indices that choose between windows, by their axes.
    columns = {a: c for c, a in enumerate(numbers.start_index_map) if sizes[a] < shape[a]}
    read: list[Indices] = [range(n) for n in sizes]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(shape)) if axis not in dropped]
    for axis, out in zip(kept, numbers.offset_dims, strict=True):
        if sizes[axis] == shape[axis]:
            read[axis] = part[out] = need[out]
    for axis, i in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        read[axis] = index_part[i]
    new_sizes = tuple(1 if a in dropped else len(read[a]) for a in range(len(shape)))
    elements, firsts = starts(indices), {}
    for axis, column in columns.items():
        read[axis] = range(shape[axis])
        if elements is not None:
            found = elements[np.ix_(*index_part)][..., column].ravel()
            firsts[axis] = tuple(clipped(i, shape[axis] - sizes[axis]) for i in found)
            if len(distinct := dict.fromkeys(firsts[axis])) * sizes[axis] <= MOST_LISTED:
                read[axis] = tuple(first + i for first in distinct for i in range(sizes[axis]))

    def emit(emitter: Emitter, x: Piece, index_piece: Piece) -> list[Piece]:
        at, params = emitter.take(index_piece, index_part), dict(eqn.params, slice_sizes=new_sizes)
        if moved := [axis for axis in columns if len(x.part[axis]) < shape[axis]]:
            new: list[Any] = list(lax.split(as_int32(at), [1] * at.shape[-1], at.ndim - 1))
            for axis in moved:
                old = new[columns[axis]]
                place = np.array(positions(x.part[axis], firsts[axis]), np.int32).reshape(old.shape)
                new[columns[axis]] = place
                if mode == lax.GatherScatterMode.FILL_OR_DROP:
                    limit = np.int32(shape[axis] - sizes[axis])
                    is_inside = lax.eq(old, lax.clamp(np.int32(0), old, limit))
                    new[columns[axis]] = lax.select(is_inside, place, np.full_like(place, -1))
            at = lax.concatenate(new, at.ndim - 1)
            params.update(indices_are_sorted=False, unique_indices=False)
        array = emitter.take(x, tuple(x.part[a] if a in columns else r for a, r in enumerate(read)))
        return [Piece(lax.gather_p.bind(array, at, **params), tuple(part))]

    return Plan([tuple(read), index_part], emit)


RULES: dict[Any, Callable[..., Plan | None]] = {
    lax.concatenate_p: _concatenate,
    lax.dynamic_slice_p: _dynamic_slice,
    lax.gather_p: _gather,
    lax.reshape_p: _reshape,
    lax.rev_p: _rev,
    lax.slice_p: _slice,
    lax.split_p: _split,
    lax.squeeze_p: _reshape,
    lax.stack_p: _concatenate,
    lax.unstack_p: _unstack,
}
