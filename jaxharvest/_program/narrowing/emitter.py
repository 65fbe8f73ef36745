"""Runs a planned jaxpr forwards, holding only a part of each value."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from ... import _jax
from ..._jax import Jaxpr
from ..evaluation import bind, source_of
from .parts import (
    LARGEST_INDEX,
    Indices,
    Need,
    Part,
    PerRow,
    Traced,
    compact,
    is_locally_wide,
    sources,
    whole,
)


class ValuePart(NamedTuple):
    """An array that holds one part of a value."""

    array: Any
    part: Part


@dataclasses.dataclass(frozen=True)
class EquationPlan:
    """How to compute what is needed of an equation's results.

    Attributes:
        reads: What that needs of each operand.
        emit: Takes the `Emitter` and a piece of each operand, which may hold more than is read.
            Returns a piece of each result, which may hold the whole of any axis. What is not
            needed is None.
        cost: About how many arithmetic operations that takes.
    """

    reads: Sequence[Need]
    emit: Callable[..., Sequence[Any]]
    cost: int = 0


@dataclasses.dataclass(frozen=True)
class JaxprPlan:
    """How to compute what is needed of a jaxpr's results.

    Attributes:
        plans: Each equation that is needed and its plan, in the order in which they run.
        reads: What that needs of each input.
        results: What is needed of each result.
    """

    jaxpr: Jaxpr
    plans: Sequence[tuple[Any, EquationPlan]]
    reads: Sequence[Need]
    results: Sequence[Need]
    cost: int


def unchanged(eqn: Any, cost: int = 0) -> EquationPlan:
    """The plan that runs an equation as it is, on whole operands."""
    is_wide = any(is_locally_wide(v.aval) for v in (*eqn.invars, *eqn.outvars))

    def emit(_: Emitter, *operands: ValuePart) -> list[ValuePart]:
        with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
            outs = bind(eqn.primitive, eqn.params, [x.array for x in operands])
        return [ValuePart(out, whole(v.aval)) for out, v in zip(outs, eqn.outvars, strict=True)]

    return EquationPlan([whole(v.aval) for v in eqn.invars], emit, cost)


class Emitter:
    """One run of one jaxpr. A loop's body may use traced indices from the run that is `outside`."""

    def __init__(self, outside: "Emitter | None" = None) -> None:
        self._outside = outside
        self._pieces: dict[Any, Any] = {}
        self._indices: dict[Indices, Any] = {}

    def run(self, schedule: JaxprPlan, inputs: Sequence[ValuePart | None]) -> list[Any]:
        """Returns exactly the needed part of each result, as a piece, or else None."""
        jaxpr, consts = _jax.parts(schedule.jaxpr)
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            self._pieces[var] = ValuePart(const, whole(var.aval))
        self._pieces.update(zip(jaxpr.invars, inputs, strict=True))
        for eqn, plan in schedule.plans:
            with source_of(eqn), eqn.ctx.manager:
                outs = plan.emit(self, *map(self._read, eqn.invars))
            self._pieces.update(zip(eqn.outvars, outs, strict=True))
        return list(map(self.piece, map(self._read, jaxpr.outvars), schedule.results))

    def piece(self, piece: Any, part: Need) -> ValuePart | None:
        return None if part is None else ValuePart(self.take(piece, part), part)

    def take(self, piece: ValuePart, part: Part) -> Any:
        """The array of a part, whose indices may be in any order, out of a piece that holds it."""
        x, held = piece
        axes = [axis for axis in range(len(part)) if part[axis] != held[axis]]
        for axis in sorted(axes, key=lambda axis: len(part[axis]) / len(held[axis])):
            x = self._take_along(x, axis, positions(held[axis], part[axis]))
        return x

    def _take_along(self, x: Any, axis: int, at: Indices) -> Any:
        if type(at) is range:
            if at.step < 0:
                return lax.rev(self._take_along(x, axis, at[::-1]), (axis,))
            is_all = len(at) == x.shape[axis]
            return x if is_all else lax.slice_in_dim(x, at[0], at[-1] + 1, at.step, axis)
        if any(type(i) is PerRow for i in at):
            groups = itertools.groupby(at, lambda i: i.axis if type(i) is PerRow else None)
            taken = [
                self._take_along(x, axis, compact(group))
                if rows is None
                else self._take_by_row(x, axis, rows, [i.indices for i in group])
                for rows, group in groups
            ]
            return lax.concatenate(taken, axis)
        if all(i == at[0] + n for n, i in enumerate(at)):
            start = lax.reshape(self.evaluate(at[:1]), ())
            return lax.dynamic_slice_in_dim(x, start, len(at), axis, allow_negative_indices=False)
        others = tuple(a for a in range(x.ndim) if a != axis)
        return lax.gather(
            x,
            lax.reshape(self.evaluate(at), (len(at), 1)),
            lax.GatherDimensionNumbers(others, (axis,), (axis,)),
            (*x.shape[:axis], 1, *x.shape[axis + 1 :]),
            mode="promise_in_bounds",
        )

    def _take_by_row(self, x: Any, axis: int, rows: int, columns: Sequence[Indices]) -> Any:
        at = lax.stack(list(map(self.evaluate, columns)), int(rows < axis))
        others = tuple(a for a in range(x.ndim) if a not in (axis, rows))
        return lax.gather(
            x,
            lax.expand_dims(at, [2]),
            lax.GatherDimensionNumbers(others, (axis,), (axis,), (rows,), (int(axis < rows),)),
            [n if a in others else 1 for a, n in enumerate(x.shape)],
            mode="promise_in_bounds",
        )

    def evaluate(self, indices: Indices) -> Any:
        """Some indices as a vector."""
        if indices not in self._indices:
            self._indices[indices] = self._evaluate(indices)
        return self._indices[indices]

    def _evaluate(self, indices: Indices) -> Any:
        starts, tables, size = {}, [], 0
        for var in sources(indices):
            tables.append(lax.reshape(as_int32(self._read(var).array), (var.aval.size,)))
            starts[var], size = size, size + var.aval.size
        if not tables:
            return np.array(indices, np.int32)
        at, limit, scale, offset = np.array(
            [
                (starts[i.var] + i.at, i.limit, i.scale, i.offset)
                if type(i) is Traced
                else (0, 0, 1, i)
                for i in indices
            ],
            np.int32,
        ).T
        found = self._take_along(lax.concatenate(tables, 0), 0, compact(at.tolist()))
        found = lax.clamp(np.int32(0), found, limit)
        found = lax.mul(found, scale) if (scale != 1).any() else found
        return lax.add(found, offset) if offset.any() else found

    def _read(self, atom: Any) -> Any:
        if type(atom) is Literal:
            return ValuePart(atom.val, whole(atom.aval))
        if atom not in self._pieces and self._outside:
            return self._outside._read(atom)
        return self._pieces.get(atom)


def positions(held: Indices, wanted: Indices) -> Indices:
    """Where some indices are among those that are held: a list with them, or the whole axis."""
    if type(held) is range and type(wanted) is range:
        first, last = held.index(wanted[0]), held.index(wanted[-1])
        step = (last - first) // max(len(wanted) - 1, 1) or 1
        return range(first, last + step, step)
    places = {} if type(held) is range else {i: n for n, i in enumerate(held)}

    def place(i: Any) -> Any:
        if i in places:
            return places[i]
        if type(i) is PerRow:
            return PerRow(i.axis, tuple(map(place, i.indices)))
        return i if type(i) is Traced else held.index(i)

    return compact(map(place, wanted))


def as_int32(indices: Any) -> Any:
    """Converts indices, so that those which are out of range stay so, on the same side."""
    dtype = jax.typeof(indices).dtype
    if not np.can_cast(dtype, np.int32):
        lowest = dtype.type(-1 if dtype.kind == "i" else 0)
        indices = lax.clamp(lowest, indices, dtype.type(LARGEST_INDEX))
    return lax.convert_element_type(indices, np.int32)
