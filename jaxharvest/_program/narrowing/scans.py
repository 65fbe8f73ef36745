"""The rule for `scan`.

What the loop needs of its carry is a fixed point: the least part that holds what is needed of the
result, and all that a step reads to compute that part. The last step has only to compute the
former, which may be far less. It then runs after the loop, as plain equations.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from ... import _jax
from ..._jax import Jaxpr
from ..scanning import read_row, rows_in_order, scan_operands, scan_rows
from ..steps import is_ref
from .emitter import Emitter, EquationPlan, JaxprPlan, ValuePart
from .parts import Indices, Need, flattened, is_plain, is_static, join, whole

# The last step leaves the loop if that saves these shares of one step, and of the whole loop.
_OF_A_STEP, _OF_THE_LOOP = 0.1, 0.002
# The search for a fixed point gives up on an axis that still grows after the first of these numbers
# of rounds, and on all axes after the second.
_ROUNDS_FOR_AN_AXIS, _ROUNDS = 2, 8

_Planner = Callable[[Jaxpr, Sequence[Need]], JaxprPlan]


@dataclasses.dataclass(frozen=True)
class _AlikeSteps:
    """Consecutive steps with one schedule, as the rows of `xs` in the order in which they run."""

    rows: range
    step: JaxprPlan
    is_loop: bool

    @property
    def cost(self) -> int:
        return len(self.rows) * self.step.cost

    @property
    def is_idle(self) -> bool:
        return not self.step.plans and all(result is None for result in self.step.results)


def scan(eqn: Any, needs: Sequence[Need], planner: _Planner) -> EquationPlan | None:
    consts, carry, xs = scan_operands(eqn.params, eqn.invars)
    values = [*(v for v in consts if not is_ref(v)), *carry, *xs, *eqn.outvars]
    length = eqn.params["length"]
    if type(length) is not int or not length or not all(is_plain(v.aval) for v in values):
        return None
    return _Scan(eqn, needs, planner).plan()


class _Scan:
    """One scan, and what is needed of its results."""

    def __init__(self, eqn: Any, needs: Sequence[Need], planner: _Planner) -> None:
        self._eqn, self._body, self._planner = eqn, eqn.params["jaxpr"], planner
        fixed, carried = _jax.scan_counts(eqn.params)
        self._consts, self._carry = slice(fixed), slice(fixed, fixed + carried)
        self._xs = slice(fixed + carried, None)
        self._final = needs[:carried]
        self._ys = list(map(flattened, needs, (v.aval for v in eqn.outvars)))[carried:]
        self._wholes = [whole(aval) for aval in self._body.in_avals]

    def plan(self) -> EquationPlan:
        stretches, length = self._stretches(), self._eqn.params["length"]
        steps = [stretch.step.reads for stretch in stretches]
        reads = list(map(join, zip(*steps, strict=True), self._wholes))
        first = stretches[0]
        reads[self._carry] = self._carried(first) if first.is_loop else steps[0][self._carry]
        reads[self._xs] = [None if x is None else (range(length), *x) for x in reads[self._xs]]

        def emit(emitter: Emitter, *operands: Any) -> list[Any]:
            pieces = list(map(emitter.piece, operands, reads))
            consts, carry, xs = pieces[self._consts], pieces[self._carry], pieces[self._xs]
            stacks = []
            for stretch in stretches:
                run = self._loop if stretch.is_loop else self._step
                carry, ys = run(emitter, stretch, consts, carry, xs)
                stacks.append(ys)
            return [*carry, *map(_concatenate, zip(*stacks, strict=True))]

        return EquationPlan(reads, emit, sum(stretch.cost for stretch in stretches))

    def _stretches(self) -> list[_AlikeSteps]:
        rows = rows_in_order(self._eqn.params)
        if not self._eqn.effects and all(need is None for need in self._final):
            rows = rows[: 1 + max(_last(rows, y[0]) for y in self._ys if y is not None)]
        step = self._planner(self._body, [*self._final, *self._ys_in(rows[-1:])])
        last = _AlikeSteps(rows[-1:], step, is_loop=False)
        loop = self._settle(rows, self._final)
        worthwhile = loop.cost - max(_OF_A_STEP * loop.step.cost, _OF_THE_LOOP * loop.cost)
        peeled = [self._settle(rows[:-1], step.reads[self._carry])] if len(rows) > 1 else []
        # Earlier steps may have nothing to do, as in a `lax.map` of which the last row is read.
        peeled = [*(stretch for stretch in peeled if not stretch.is_idle), last]
        return peeled if sum(stretch.cost for stretch in peeled) < worthwhile else [loop]

    def _ys_in(self, rows: range) -> list[Need]:
        """What is needed of each `y` in a stretch of steps."""
        return [y[1:] if y is not None and _last(rows, y[0]) >= 0 else None for y in self._ys]

    def _settle(self, rows: range, carry: Sequence[Need]) -> _AlikeSteps:
        """A loop whose carry has at least these parts."""
        wholes, ys, carry = self._wholes[self._carry], self._ys_in(rows), list(carry)
        for done in range(_ROUNDS):
            step = self._planner(self._body, [*carry, *ys])
            grown = list(map(join, zip(carry, step.reads[self._carry], strict=True), wholes))
            if grown == carry:
                return _AlikeSteps(rows, step, is_loop=True)
            carry = (
                list(map(_widen, carry, grown, wholes)) if done >= _ROUNDS_FOR_AN_AXIS else grown
            )
        return _AlikeSteps(rows, self._planner(self._body, [*wholes, *ys]), is_loop=True)

    def _carried(self, stretch: _AlikeSteps) -> list[Need]:
        return list(stretch.step.results[: len(self._final)])

    def _step(
        self, emitter: Emitter, stretch: _AlikeSteps, consts: Any, carry: Any, xs: Any
    ) -> tuple[list[Any], list[Any]]:
        [row], count = stretch.rows, len(carry)
        rows = [x and ValuePart(read_row(x.array, row), x.part[1:]) for x in xs]
        outs = Emitter(emitter).run(stretch.step, [*consts, *carry, *rows])
        part = range(row, row + 1)
        ys = [y and ValuePart(lax.expand_dims(y.array, [0]), (part, *y.part)) for y in outs[count:]]
        return outs[:count], ys

    def _loop(
        self, emitter: Emitter, stretch: _AlikeSteps, consts: Any, carry: Any, xs: Any
    ) -> tuple[list[Any], list[Any]]:
        rows, count, initial = stretch.rows[:: stretch.rows.step], len(carry), _arrays(carry)

        def step(state: Sequence[Any], row: Sequence[Any]) -> list[Any]:
            inputs = [
                *consts,
                *_pieces(state, [x and x.part for x in carry]),
                *_pieces(row, [x and x.part[1:] for x in xs]),
            ]
            return _arrays(Emitter(emitter).run(stretch.step, inputs))

        avals = list(map(jax.typeof, initial))
        outs = scan_rows(self._eqn.params, rows, step, avals, initial, _arrays(xs))
        ys = [None if y is None else (rows, *y) for y in stretch.step.results[count:]]
        pieces = _pieces(outs, [*self._carried(stretch), *ys])
        return pieces[:count], pieces[count:]


def _last(rows: range, wanted: Indices) -> int:
    """The last position in `rows` of a row that may be wanted, or -1."""
    if not is_static(wanted):
        return len(rows) - 1
    return next((rows.index(row) for row in wanted[:: -rows.step] if row in rows), -1)


def _widen(old: Need, new: Need, everything: Any) -> Need:
    """Takes all of each axis that has grown."""
    if old is None or new is None:
        return new
    return tuple(a if a == b else axis for a, b, axis in zip(old, new, everything, strict=True))


def _arrays(pieces: Sequence[ValuePart | None]) -> list[Any]:
    return [piece.array for piece in pieces if piece]


def _pieces(arrays: Sequence[Any], parts: Sequence[Need]) -> list[Any]:
    """Undoes `_arrays`."""
    remaining = iter(arrays)
    return [None if part is None else ValuePart(next(remaining), part) for part in parts]


def _concatenate(stacks: Sequence[ValuePart | None]) -> ValuePart | None:
    """Joins the rows of one `y` from consecutive stretches."""
    held = sorted(filter(None, stacks), key=lambda stack: stack.part[0][0])
    if not held:
        return None
    rows = range(held[0].part[0][0], held[-1].part[0][-1] + 1)
    return ValuePart(lax.concatenate(_arrays(held), 0), (rows, *held[0].part[1:]))
