"""Finds what is needed of each value of a jaxpr, going backwards from its results.

XLA does not move a slice through a matrix product, so `(x @ w)[:, -1, t]` pays for every position
and every token. After `narrow`, it is `x[:, -1] @ w[:, t]`.

Each equation's rule says what it reads of its operands to compute a part of its results. What is
needed of a value is the join of what its readers read. An equation with no rule reads everything.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Literal

from ... import _jax
from ..._jax import Jaxpr
from ..addresses import variables
from . import arithmetic, movement, scans
from .emitter import Emitter, EquationPlan, JaxprPlan, ValuePart, unchanged
from .parts import Need, flattened, is_plain, join, size_of, sources, whole
from .starts import Starts

_RULES: dict[Any, Callable[..., EquationPlan | None]] = {**arithmetic.RULES, **movement.RULES}


def narrow(jaxpr: Jaxpr) -> Jaxpr:
    """A closed jaxpr with the same results and effects, which computes only what they read.

    It does not look inside calls, so `inline` those first. Equations keep their order, except that
    those which compute an index may move up to the first equation that is narrowed to that index.
    """
    planners = functools.cache(_Planner)

    def schedule(jaxpr: Jaxpr, results: Sequence[Need]) -> JaxprPlan:
        return planners(jaxpr).schedule(tuple(results), schedule)

    planned = schedule(jaxpr, list(map(whole, jaxpr.out_avals)))

    def run(*args: Any) -> list[Any]:
        inputs = list(map(ValuePart, args, map(whole, jaxpr.in_avals)))
        return [piece.array for piece in Emitter().run(planned, inputs)]

    return _jax.trace(run, jaxpr.in_avals, jaxpr)


class _Planner:
    """Plans one jaxpr. The body of a loop is planned several times, for different needs."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._closed, self._jaxpr = jaxpr, _jax.parts(jaxpr)[0]
        self._starts = Starts(jaxpr)
        self._schedules: dict[tuple[Need, ...], JaxprPlan] = {}
        self._definitions = {v: i for i, eqn in enumerate(self._jaxpr.eqns) for v in eqn.outvars}
        # For each variable, the last equation that cannot move and that it must come after.
        self._ready = dict.fromkeys([*self._jaxpr.constvars, *self._jaxpr.invars], -1)
        for i, eqn in enumerate(self._jaxpr.eqns):
            operands = (self._ready[v] for v in variables(eqn.invars))
            ready = max(operands, default=-1) if _can_move(eqn) else i
            self._ready.update(dict.fromkeys(eqn.outvars, ready))

    def schedule(self, results: tuple[Need, ...], planner: Any) -> JaxprPlan:
        if results not in self._schedules:
            self._schedules[results] = self._schedule(results, planner)
        return self._schedules[results]

    def _schedule(self, results: Sequence[Need], planner: Any) -> JaxprPlan:
        reads: dict[Any, list[Need]] = collections.defaultdict(list)
        feeds_index: set[Any] = set()
        plans: dict[int, EquationPlan] = {}
        indices: dict[int, list[Any]] = {}

        def read(atoms: Sequence[Any], parts: Sequence[Need]) -> None:
            for atom, part in zip(atoms, parts, strict=True):
                if type(atom) is not Literal:
                    reads[atom].append(part)

        def need(var: Any, before: int) -> Need:
            """What is needed of it, by indices that can be computed before this equation."""
            part = join(reads.pop(var, ()), everything := whole(var.aval))
            if part is None or part is everything:
                return part
            return tuple(
                some if all(self._ready.get(v, -2) < before for v in sources(some)) else axis
                for some, axis in zip(part, everything, strict=True)
            )

        read(self._jaxpr.outvars, results)
        for i, eqn in reversed(list(enumerate(self._jaxpr.eqns))):
            # One that an index may pull forward must not itself wait for an index.
            moves = not feeds_index.isdisjoint(eqn.outvars) and _can_move(eqn)
            needs = [need(var, -1 if moves else i) for var in eqn.outvars]
            if not eqn.effects and all(part is None for part in needs):
                continue
            plans[i], indices[i] = self._plan(eqn, needs, planner), self._sources(needs)
            read(eqn.invars, plans[i].reads)
            used = self._sources(plans[i].reads)
            read(used, [whole(var.aval) for var in used])
            feeds_index.update(used, variables(eqn.invars) if moves else ())
        inputs = [flattened(need(var, -1), var.aval) for var in self._jaxpr.invars]
        ordered = [(self._jaxpr.eqns[i], plans[i]) for i in self._order(plans, indices)]
        return JaxprPlan(
            self._closed, ordered, inputs, results, sum(p.cost for p in plans.values())
        )

    def _plan(self, eqn: Any, needs: Sequence[Need], planner: Any) -> EquationPlan:
        plan, wholes = None, [whole(var.aval) for var in eqn.outvars]
        if eqn.primitive is lax.scan_p:
            plan = scans.scan(eqn, needs, planner)
        elif eqn.primitive in _RULES and not eqn.effects and _is_divisible(eqn):
            plan = _RULES[eqn.primitive](eqn, needs, self._starts)
            if plan and needs == wholes:
                return _unless_whole(eqn, plan)
        return plan or unchanged(eqn, sum(map(size_of, wholes)))

    def _sources(self, parts: Iterable[Need]) -> list[Any]:
        """The variables of this jaxpr that hold traced indices of these parts."""
        found = (var for part in parts for some in part or () for var in sources(some))
        return [var for var in found if var in self._ready]

    def _order(self, plans: dict[int, EquationPlan], indices: dict[int, list[Any]]) -> list[int]:
        """The program's order, but with each equation after those that compute its indices."""
        order: dict[int, None] = {}
        stack, entered = list(plans), set()
        while stack:
            if (i := stack.pop()) in entered:
                order.setdefault(i)
                continue
            entered.add(i)
            inputs = (*variables(self._jaxpr.eqns[i].invars), *indices[i])
            before = {self._definitions.get(var, -1) for var in inputs}
            stack += [
                i,
                *sorted((j for j in before if j in plans and j not in order), reverse=True),
            ]
        return list(order)


def _unless_whole(eqn: Any, plan: EquationPlan) -> EquationPlan:
    """Leaves an equation whose results are all needed as it is, if its operands arrive whole."""
    original = unchanged(eqn)

    def emit(emitter: Emitter, *operands: Any) -> Sequence[ValuePart]:
        is_whole = [x and x.part for x in operands] == original.reads
        return (original if is_whole else plan).emit(emitter, *operands)

    return dataclasses.replace(plan, emit=emit)


def _is_divisible(eqn: Any) -> bool:
    avals = (v.aval for v in (*eqn.invars, *eqn.outvars))
    return all(is_plain(aval) and isinstance(aval.dtype, np.dtype) and aval.size for aval in avals)


def _can_move(eqn: Any) -> bool:
    """Whether it may run earlier, to compute an index. A model's layers stay where they are."""
    is_heavy = eqn.primitive in (lax.dot_general_p, lax.conv_general_dilated_p)
    return eqn.primitive in _RULES and not is_heavy and not eqn.effects
