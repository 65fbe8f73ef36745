"""Inverts a loop through the equation that its result satisfies, without replaying its steps.

Say that the result obeys `x = g(x, z)`, where each element of `g` reads only earlier elements of
`x`, in some order. Then `dx/dz = (I - dg/dx)^-1 dg/dz`, and the first factor has a determinant of
1. So it is enough to invert `z -> g(x, z)`, in which `x` is known: one pass, for a masked
autoregressive flow in its sampling direction. Two kinds of loop end at such a fixed point:

- one that writes each element of an array once, which `rules/filling.py` rewrites as `g`;
- one that repeats `x = g(x, z)` at least as often as the elements have levels.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from .... import _jax
from ...execution import claims
from ...execution.run import Run, conform
from ...execution.schedule import Plan
from ...facts.constants import evaluating
from ...facts.intervals import array_module
from ...facts.zeros import Reach, Zeros
from ...graph.evaluation import computed
from ...graph.graph import Graph, Op, Var, is_float
from ...graph.masks import ALL, Mask, all_same
from ...graph.rule import Obstacle, Part, State, Step
from ...lowering.normalise import normalise
from ...lowering.repeats import repeats
from ...planner.dependence import Levels, follow
from ...planner.plan import plan
from ...rules.bodies import bindings, failure, is_settled, parts, store, sure_masks
from ...rules.control import is_short, stepwise
from ...rules.filling import Filled, LoopIndices
from ...rules.movement import passing

# Whether an added mask holds depends on the scores that it hides. Those change as the loop runs,
# so a check of the result would say nothing about the steps.
_REACHES = (Reach.KNOWN, Reach.WEIGHTS)

# From a run and the values of an equation's inputs. It may add guards of its own.
Condition = Callable[[Run, list[Any]], Any]


def solver(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    for op in stuck:
        if op.name == "scan":
            yield from _sweeping(op, state)
            yield from _filling(op, state) if op.cached(LoopIndices).fills else ()
        elif len(op.outs) == 1 and is_float(op.out):
            yield from _unrolled(op, state)


class _Equation(NamedTuple):
    """`results = g(operands, finals)`, where the `finals` are parts of the `results`."""

    op: Op
    operands: list[Var]
    finals: list[Part]
    results: list[Var]

    def graph(self, g: Callable[[dict[Var, Any], Sequence[Any]], Sequence[Any]]) -> Graph:
        count = len(self.operands)
        inputs = [
            Var(v.aval, v.live, outer=v, is_copy=True, spread=v.spread) for v in self.operands
        ]
        inputs += [Var(var.aval, live=True, spread=var.spread) for var, _ in self.finals]

        def flat(*args: Any) -> list[Any]:
            outs = g(dict(zip(self.operands, args, strict=False)), args[count:])
            return list(map(conform, outs, self.results))

        with self.op.retracing():
            jaxpr = _jax.trace(flat, [var.aval for var in inputs])
        return normalise(jaxpr, inputs, self.op.setting, self.op)

    def planned(self, graph: Graph, state: State) -> Plan:
        known = sure_masks(self.operands, state.known) + [ALL] * len(self.finals)
        return plan(graph, known, sure_masks(self.results, state.credit))

    def step(self, plans: Sequence[Plan], state: State, holds: Condition | None) -> Step:
        """Follows the first plan if the condition `holds`, and else the second, if there is one."""
        op, inputs = self.op, [*self.operands, *(var for var, _ in self.finals)]
        count, known = len(self.operands), sure_masks(self.operands, state.known)
        recurs = any(var.consumers for plan in plans for var in plan.graph.inputs[count:])
        solved, credit = plans[0].solved, sure_masks(self.results, state.credit)

        def through(run: Run, body: Callable[[Plan], tuple[Run, Any]]) -> Any:
            guarded = []

            def branch(plan: Plan) -> Any:
                inner, results = body(plan)
                guarded.append(inner.is_guarded)
                return results, inner.typed_ledger(op)

            ok = holds(run, [run.read(var) for var in inputs]) if holds else True
            first, *other = (functools.partial(branch, plan) for plan in plans)
            if ok is not True and not other:
                run.require(ok, f"The masks in {op} do not let its steps reach a fixed point.")
            # Without the remat, every gradient would set memory aside for the slow branch.
            results, ledger = lax.cond(ok, first, jax.checkpoint(*other)) if other else first()
            run.absorb(ledger, any(guarded))
            return results

        def solve(run: Run) -> None:
            given = bindings(run, inputs, known + [ALL] * len(self.finals))
            outs = bindings(run, self.results, credit)

            def body(plan: Plan) -> tuple[Run, Any]:
                inner = plan.solve(run.mode, given, outs)
                return inner, bindings(inner, plan.graph.inputs, solved)

            store(run, inputs, solved, through(run, body))

        def measure(run: Run) -> None:
            run.evaluate(op)
            given = bindings(run, inputs)

            def body(plan: Plan) -> tuple[Run, Any]:
                inner = plan.measure(run.mode, given)
                return inner, list(map(inner.terms, plan.graph.outputs))

            for var, terms, mask in zip(self.results, through(run, body), credit, strict=True):
                if run.mode.per_element and mask:
                    run.hand_on(var, terms, mask)

        reads = parts(self.operands, known) + (self.finals if recurs else [])
        step = Step([op], parts(self.results, credit), parts(inputs, solved), solve, measure, reads)
        step.mixes = recurs or any(plan.mixes for plan in plans)
        step.wastes, step.is_silent = any(plan.surplus for plan in plans), True
        return step


def _checked(
    zeros: Zeros, op: Op, given: Callable[[list[Any]], dict[Var, Any]], find: Callable[..., Any]
) -> Condition | None:
    """The condition that `find` decides from the traced masks. It also checks the claims."""

    def holds(run: Run, values: list[Any]) -> Any:
        own, verdicts = given(lax.stop_gradient(values)).get, list[Any]()
        ok, found = find(computed(list(zeros.masks), own)) if zeros.masks else (True, zeros)
        wanted = [claimed.out for claimed in found.claimed]
        computed(wanted, own, (), lambda op: claims.checking(op, found, {}, verdicts))
        claims.require(run, verdicts, op)
        return ok

    return holds if zeros.masks or zeros.claimed else None


# Loops that fill an array


def _filling(op: Op, state: State) -> Iterator[Step | Obstacle]:
    loop = op.cached(LoopIndices)
    late = {
        i: Mask.where(fill.written) | state.credit(op.outs[i]).surely
        for i, fill in loop.fills.items()
        if state.credit(op.outs[i])
        and not Mask.where(fill.written) - state.known(op.outs[i]).surely
    }
    if late:
        filled = Filled(loop, {i: mask.table[..., 0] for i, mask in late.items()})
        finals = [(op.outs[i], mask) for i, mask in late.items()]
        equation = _Equation(op, list(dict.fromkeys(op.ins)), finals, op.outs)

        @functools.cache
        def planned(once: bool) -> Plan:
            graph = equation.graph(
                lambda own, finals: filled([*map(own.get, op.ins)], finals, once)
            )
            return equation.planned(graph, state)

        def serves(once: bool) -> bool:
            # Surplus outputs may only be constants, which writing the loop out would show.
            return is_settled(planned(once)) and not (planned(once).surplus and is_short(op))

        if (zeros := _reads_final_elements(filled)) and serves(True):
            plans, holds = [planned(True)], _in_time(filled, equation, zeros)
            if zeros.masks and serves(False) and all_same(plans[0].solved, planned(False).solved):
                plans.append(planned(False))
            if not zeros.masks or len(plans) > 1 or not is_short(op):
                yield equation.step(plans, state, holds)
        if serves(False):
            yield equation.step([planned(False)], state, None)
    if unwritten := _unwritten(loop, state):  # What the first value gives away may help.
        yield dataclasses.replace(passing(op, unwritten), is_silent=True)
    if isinstance(found := stepwise(op, state), Step):
        yield found
    elif late and not is_short(op):
        inner = failure(op, [planned(False)], "its steps do not determine what they read")
        where = "" if inner.op is op else f"in its body, at {inner.op}, "
        conds = (own for own in loop.body.ops if own.name == "cond")
        cond = next((own.origin.eqn for own in conds if loop.is_scheduled(own.ins[0])), None)
        yield Obstacle(op, inner.lossy, where + inner.reason, inner.remedy, cond)


def _unwritten(loop: LoopIndices, state: State) -> list[tuple[Var, Var, Mask]]:
    """The credited elements that pass through a loop, to a first value that is not known."""
    for i, fill in loop.fills.items():
        first, last = loop.op.ins[loop.consts + i], loop.op.outs[i]
        if (
            mask := state.credit(last).surely
            - Mask.where(fill.written)
            - state.known(first).possibly
        ):
            return [(first, last, mask)]
    return []


def _are_final(filled: Filled, zeros: Zeros) -> Any:
    """Whether what each step takes from a network depends only on what earlier steps wrote."""
    marks = {var: filled.fills[i].steps for var, i in filled.versions.items()}
    if xp := zeros.masks and array_module(*zeros.masks.values()):
        marks = {var: xp.asarray(steps) for var, steps in marks.items()}
    shared = [op for op in filled.loop.body.ops if all(map(filled.is_shared, op.ins))]
    follow([op for op in shared if op.outs and op.out not in marks], marks, {}, zeros)
    ok: Any = True
    for var, places in filled.shortcuts:
        if var in marks:
            steps = array_module(marks[var]).broadcast_to(marks[var], var.shape).ravel()[places]
            times = filled.loop.times.reshape(-1, *[1] * (places.ndim - 1))
            ok &= ((steps <= times) | (places < 0)).all()
    return ok


def _reads_final_elements(filled: Filled) -> Zeros | None:
    """The zeros by which `_are_final` holds, at least with traced masks all on or all off."""
    for reach in _REACHES if filled.shortcuts else ():
        for guess in (True, False):
            with evaluating():
                if _are_final(filled, zeros := Zeros(reach=reach, guess=guess)):
                    return zeros
            if not zeros.masks:
                break
    return None


def _in_time(filled: Filled, equation: _Equation, zeros: Zeros) -> Condition | None:
    def given(values: list[Any]) -> dict[Var, Any]:
        own = dict(zip(equation.operands, values, strict=False))
        return filled.given([own[var] for var in equation.op.ins], values[len(own) :])

    def find(masks: Sequence[Any]) -> tuple[Any, Zeros]:
        return _are_final(filled, found := zeros.with_masks(masks)), found

    return _checked(zeros, equation.op, given, find)


# Loops that sweep over an array


def _sweeping(op: Op, state: State) -> Iterator[Step]:
    loop = op.cached(LoopIndices)
    credited = [i for i, var in enumerate(op.outs) if state.credit(var)]
    if len(credited) != 1 or (i := credited[0]) >= loop.carried or not is_float(op.outs[i]):
        return
    inner, outer = loop.body.inputs[: loop.consts], op.ins[: loop.consts]
    if not loop.derived([*inner, loop.carry[i]], lambda var: not var.live)(loop.body.outputs[i]):
        return  # Its steps differ.

    def sweep(own: dict[Var, Any], finals: Sequence[Any]) -> list[Any]:
        given = dict(zip([*inner, loop.carry[i]], [*map(own.get, outer), *finals], strict=True))
        return computed([loop.body.outputs[i]], given.get)

    operands, result = list(dict.fromkeys(outer)), op.outs[i]
    equation = _Equation(op, operands, [(result, ALL)], [result])
    yield from _converged(equation, sweep, op.params["length"], state)


def _unrolled(op: Op, state: State) -> Iterator[Step]:
    for start, count, operands, ops in repeats(op.out):

        def sweep(own: dict[Var, Any], finals: Sequence[Any], start: Var = start) -> list[Any]:
            given = own | {start: finals[0]}
            return computed([op.out], given.get, [start.producer] if start.producer else [])

        equation = _Equation(op, operands, [(op.out, ALL)], [op.out])
        for step in _converged(equation, sweep, count, state):
            yield dataclasses.replace(step, ops=ops, forwards=[step])
        if count > 2:
            return  # What is left are several rounds taken as one.


def _converged(equation: _Equation, sweep: Any, count: int, state: State) -> Iterator[Step]:
    """The step for `count` sweeps, if they reach the fixed point from any start."""
    (result,) = equation.results
    if state.known(result) is not ALL or all(state.known(v) is ALL for v in equation.operands):
        return
    graph = equation.graph(sweep)

    def waiting(marks: Any, zeros: Zeros) -> Any:
        made = follow(graph.ops, {graph.inputs[-1]: marks}, {}, zeros)
        return made.get(graph.outputs[0], np.False_)

    levels = Levels.of(waiting, np.ones((), bool), lambda var: False, _REACHES)
    if levels is None or (levels.fixed is not None and levels.fixed.max() >= count):
        return
    if levels.fixed is None and count < min((n for n in result.shape if n > 1), default=1):
        return  # Traced masks would likely fail the check, and the loop may invert in another way.

    def given(values: list[Any]) -> dict[Var, Any]:
        return dict(zip(graph.inputs, values, strict=True))

    def find(masks: Sequence[Any]) -> tuple[Any, Zeros]:
        found, acyclic, zeros = levels.find(result.shape, masks)
        return acyclic & (found.max() < count), zeros

    if is_settled(found := equation.planned(graph, state)):
        yield equation.step([found], state, _checked(levels.zeros, equation.op, given, find))
