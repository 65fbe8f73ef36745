"""The rule for `gather`. It reads the windows at its indices, and then gathers among those.

So `logits[:, tokens]` needs some columns of `logits`, and then takes columns 0, 1, 2 and so on.
"""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from jax import lax

from .emitter import Emitter, EquationPlan, ValuePart, as_int32, positions
from .parts import MOST_LISTED, Indices, Part, PerRow, clipped, compact, is_static, whole
from .starts import Starts

# A row with more indices than this shares them with the other rows.
_MOST_FOR_A_ROW = 8


def gather(eqn: Any, needs: Sequence[Part], starts: Starts) -> EquationPlan | None:
    (operand, indices), numbers = eqn.invars, eqn.params["dimension_numbers"]
    shape, sizes, mode = operand.aval.shape, eqn.params["slice_sizes"], eqn.params["mode"]
    if mode == lax.GatherScatterMode.ONE_HOT:
        return None
    part, read, index_part = _passed_through(eqn, needs[0])
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    new_sizes = tuple(1 if axis in dropped else len(some) for axis, some in enumerate(read))

    # For each axis on which the windows differ, the column of the indices that says how.
    columns = {a: c for c, a in enumerate(numbers.start_index_map) if sizes[a] < shape[a]}
    firsts = _firsts(eqn, starts(indices), index_part, columns)
    by_row = _by_row({a: some for a, some in firsts.items() if sizes[a] == 1}, columns, shape)
    for axis in columns:
        distinct = dict.fromkeys(by_row.get(axis) or firsts.get(axis, ()))
        is_few = 0 < len(distinct) * sizes[axis] <= MOST_LISTED
        windows = (first + i for first in distinct for i in range(sizes[axis]))
        read[axis] = tuple(windows) if is_few else range(shape[axis])

    def emit(emitter: Emitter, x: ValuePart, index_piece: ValuePart) -> list[ValuePart]:
        at, params = emitter.take(index_piece, index_part), dict(eqn.params, slice_sizes=new_sizes)
        if narrowed := [axis for axis in columns if len(x.part[axis]) < shape[axis]]:
            new: list[Any] = list(lax.split(as_int32(at), [1] * at.shape[-1], at.ndim - 1))
            for axis in narrowed:
                held, old = x.part[axis], new[columns[axis]]
                is_by_row = axis in by_row and set(by_row[axis]) <= set(held)
                place = positions(held, by_row[axis] if is_by_row else firsts[axis])
                new[columns[axis]] = _redirected(old, place, shape[axis] - sizes[axis], mode)
            at = lax.concatenate(new, at.ndim - 1)
            params.update(indices_are_sorted=False, unique_indices=False)
        array = emitter.take(x, tuple(x.part[a] if a in columns else r for a, r in enumerate(read)))
        return [ValuePart(lax.gather_p.bind(array, at, **params), part)]

    return EquationPlan([tuple(read), index_part], emit)


def _passed_through(eqn: Any, need: Part) -> tuple[Part, list[Indices], Part]:
    """The parts of the result, of a window and of the indices, on the axes that they share."""
    (operand, indices), numbers = (v.aval for v in eqn.invars), eqn.params["dimension_numbers"]
    part, sizes = list(whole(eqn.outvars[0].aval)), eqn.params["slice_sizes"]
    batch = [axis for axis in range(len(part)) if axis not in numbers.offset_dims]
    for axis in batch:
        part[axis] = need[axis] if is_static(need[axis]) else part[axis]
    index_part = (*(part[axis] for axis in batch), range(indices.shape[-1]))

    read: list[Indices] = [range(n) for n in sizes]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(operand.ndim) if axis not in dropped]
    for axis, out in zip(kept, numbers.offset_dims, strict=True):
        if sizes[axis] == operand.shape[axis]:
            read[axis] = part[out] = need[out]
    for axis, i in _batching(eqn):
        read[axis] = index_part[i]
    return tuple(part), read, index_part


def _batching(eqn: Any) -> list[tuple[int, int]]:
    """Pairs each axis of the operand that `vmap` added with that of the indices."""
    numbers = eqn.params["dimension_numbers"]
    return list(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )


def _firsts(eqn: Any, elements: Any, part: Part, columns: dict[int, int]) -> dict[int, Indices]:
    """For each axis on which the windows differ, where each one starts, if that is known."""
    if elements is None:
        return {}
    shape, sizes = eqn.invars[0].aval.shape, eqn.params["slice_sizes"]
    grid = np.meshgrid(*part[:-1], indexing="ij")
    firsts: dict[int, Indices] = {a: tuple(grid[i].ravel().tolist()) for a, i in _batching(eqn)}
    for axis, column in columns.items():
        found = elements[np.ix_(*part)][..., column].ravel()
        firsts[axis] = tuple(clipped(i, shape[axis] - sizes[axis]) for i in found)
    return firsts


def _by_row(firsts: dict[int, Indices], axes: Container[int], shape: Any) -> dict[int, Indices]:
    """The same starts as `PerRow`s, on those of the axes where each row has a few of its own."""
    static = (axis for axis, some in firsts.items() if is_static(some))
    rows = next((axis for axis in static if len(set(firsts[axis])) == shape[axis] > 1), None)
    if rows is None:
        return {}
    found: dict[int, Indices] = {}
    for axis in (axis for axis in firsts if axis != rows and axis in axes):
        pairs = list(zip(firsts[rows], firsts[axis], strict=True))
        own: list[list[Any]] = [[] for _ in range(shape[rows])]
        for row, first in dict.fromkeys(pairs):
            own[row].append(first)
        count, *others = {len(some) for some in own}
        if not others and count <= _MOST_FOR_A_ROW and count < len(set(firsts[axis])):
            indices = [PerRow(rows, compact(column)) for column in zip(*own, strict=True)]
            found[axis] = tuple(indices[own[row].index(first)] for row, first in pairs)
    return found


def _redirected(old: Any, place: Indices, limit: int, mode: Any) -> Any:
    """A column of indices into a narrowed axis. It is out of range wherever `old` fills."""
    new = np.array(place, np.int32).reshape(old.shape)
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return new
    is_inside = lax.eq(old, lax.clamp(np.int32(0), old, np.int32(limit)))
    return lax.select(is_inside, new, np.full_like(new, -1))
