"""Rules for primitives that move elements: each maps a result's indices to an operand's."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from .emitter import Emitter, EquationPlan, ValuePart
from .gathers import gather
from .parts import (
    MOST_LISTED,
    Indices,
    Need,
    Part,
    PerRow,
    Traced,
    affine,
    clipped,
    compact,
    flattened,
    is_static,
    join,
    renumbered,
    shape_of,
    size_of,
    whole,
    with_axis,
)
from .starts import Starts


def _copies(eqn: Any, results: Sequence[Any], parts: Sequence[Need]) -> EquationPlan:
    """These parts of the results are copies of those parts of the first operand."""

    def emit(emitter: Emitter, x: ValuePart, *_: ValuePart) -> list[ValuePart | None]:
        copies = [emitter.piece(x, part) for part in parts]
        return [
            copy and ValuePart(lax.reshape(copy.array, shape_of(result)), result)
            for copy, result in zip(copies, results, strict=True)
        ]

    x, *indices = (whole(v.aval) for v in eqn.invars)
    return EquationPlan([join(parts, x), *indices], emit)


def _slice(eqn: Any, needs: Sequence[Part], _: Starts) -> EquationPlan:
    old, new = eqn.invars[0].aval, eqn.outvars[0].aval
    part = flattened(needs[0], new, keep=lambda _, rows: old.shape[rows] == new.shape[rows])
    starts = map(int, eqn.params["start_indices"])
    strides = map(int, eqn.params["strides"] or [1] * new.ndim)
    return _copies(eqn, [part], [tuple(map(affine, part, strides, starts))])


def _dynamic_slice(eqn: Any, needs: Sequence[Part], starts: Starts) -> EquationPlan | None:
    x, part, read = eqn.invars[0].aval, list(needs[0]), []
    indices = list(map(starts, eqn.invars[1:]))
    if any(index is None for index in indices):
        return None
    for axis, size in enumerate(eqn.outvars[0].aval.shape):
        start = clipped(indices[axis][()], x.shape[axis] - size)
        if type(start) is Traced:
            part[axis] = part[axis] if is_static(part[axis]) else range(size)
            if len(part[axis]) > MOST_LISTED:
                return None
        read.append(affine(part[axis], 1, start))
    return _copies(eqn, [tuple(part)], [tuple(read)])


def _rev(eqn: Any, needs: Sequence[Part], _: Starts) -> EquationPlan:
    part = list(needs[0])
    for axis in eqn.params["dimensions"]:
        part[axis] = affine(part[axis], -1, eqn.outvars[0].aval.shape[axis] - 1)
    return _copies(eqn, needs, [tuple(part)])


def _split(eqn: Any, needs: Sequence[Need], _: Starts) -> EquationPlan:
    axis, starts = eqn.params["axis"], itertools.accumulate(eqn.params["sizes"], initial=0)
    parts = [
        need and with_axis(need, axis, affine(need[axis], 1, int(start)))
        for need, start in zip(needs, starts, strict=False)
    ]
    return _copies(eqn, needs, parts)


def _unstack(eqn: Any, needs: Sequence[Need], _: Starts) -> EquationPlan:
    axis = eqn.params["axis"]
    parts = [
        None if need is None else (*need[:axis], range(i, i + 1), *need[axis:])
        for i, need in enumerate(needs)
    ]
    return _copies(eqn, needs, parts)


def _concatenate(eqn: Any, needs: Sequence[Part], _: Starts) -> EquationPlan:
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

    def emit(emitter: Emitter, *operands: ValuePart) -> list[ValuePart]:
        read = [emitter.take(x, r) for x, r in zip(operands, reads, strict=True) if r is not None]
        return [ValuePart(eqn.primitive.bind(*read, **eqn.params), part)]

    return EquationPlan(reads, emit)


def _reshape(eqn: Any, needs: Sequence[Part], _: Starts) -> EquationPlan | None:
    """Also `squeeze`. A run of axes has the same flat indices before and after."""
    if eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None:
        return None
    old, new = eqn.invars[0].aval, eqn.outvars[0].aval
    runs = list(_runs(old.shape, new.shape))
    kept = {i.start: j.start for i, j in runs if i.stop - i.start == j.stop - j.start == 1}
    # A `PerRow` survives if its two axes pass through, and is resolved if they were one.
    together = [kept.values(), *(range(j.start, j.stop) for i, j in runs if i.stop - i.start == 1)]
    need = flattened(needs[0], new, lambda a, b: any(a in axes and b in axes for axes in together))
    read, part = whole(old), whole(new)
    flat_read: Part = ()
    flat_part: Part = ()
    for before, after in runs:
        wanted = _ravel(need, new.shape, after)
        found = _unravel(wanted, old.shape[before]) if wanted else None
        narrowed = (*read[: before.start], *found, *read[before.stop :]) if found else None
        held = _ravel(narrowed, old.shape, before) if narrowed else None
        if wanted and narrowed and held:
            read, part = narrowed, (*part[: after.start], *need[after], *part[after.stop :])
        else:
            held = wanted = range(math.prod(old.shape[before]))
        flat_read, flat_part = (*flat_read, held), (*flat_part, wanted)
    read = renumbered(read, [kept.get(axis) for axis in range(old.ndim)])

    def emit(emitter: Emitter, operand: ValuePart) -> list[ValuePart]:
        x = emitter.take(operand, read)
        if flat_read != flat_part:
            x = emitter.take(ValuePart(lax.reshape(x, shape_of(flat_read)), flat_read), flat_part)
        return [ValuePart(lax.reshape(x, shape_of(part)), part)]

    return EquationPlan([read], emit)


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


def _ravel(part: Part, shape: Sequence[int], axes: slice) -> Indices | None:
    """The flat indices of a run of axes, unless they are too many or are sums of traced ones."""
    part, shape = part[axes], shape[axes]
    if len(part) == 1:
        return part[0]
    if size_of(part) == math.prod(shape):
        return range(size_of(part))
    if size_of(part) > MOST_LISTED or sum(not is_static(indices) for indices in part) > 1:
        return None
    flat = []
    for index in itertools.product(*part):
        own = (i.indices[index[i.axis - axes.start]] if type(i) is PerRow else i for i in index)
        flat.append(sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(own)))
    return compact(flat)


def _unravel(flat: Indices, shape: Sequence[int]) -> Part | None:
    """The least part that has these flat indices, if that is simple to find."""
    if len(shape) == 1:
        return (flat,)
    if len(flat) > MOST_LISTED or len(flat) == math.prod(shape) or not is_static(flat):
        return None
    return tuple(compact(np.unique(some).tolist()) for some in np.unravel_index(flat, shape))


def _for_all_rows(rule: Callable[..., EquationPlan | None]) -> Callable[..., EquationPlan | None]:
    """Spares a rule the indices that differ between rows."""
    return lambda eqn, needs, starts: rule(
        eqn, [flattened(need, v.aval) for need, v in zip(needs, eqn.outvars, strict=True)], starts
    )


RULES: dict[Any, Callable[..., EquationPlan | None]] = {
    lax.concatenate_p: _for_all_rows(_concatenate),
    lax.dynamic_slice_p: _for_all_rows(_dynamic_slice),
    lax.gather_p: _for_all_rows(gather),
    lax.reshape_p: _reshape,
    lax.rev_p: _for_all_rows(_rev),
    lax.slice_p: _slice,
    lax.split_p: _for_all_rows(_split),
    lax.squeeze_p: _reshape,
    lax.stack_p: _for_all_rows(_concatenate),
    lax.unstack_p: _for_all_rows(_unstack),
}
