"""The rule for a `sow` on the way from the inputs to the outputs.

A sow is the identity, unless a harvest around the inversion plants an edit there. The plan is made
before anyone knows of that. So the step also binds an echo of the site, which is zero without a
plant, and which the harvest replaces by the log-determinant of the edit.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ... import _jax
from ..._base import usual_promotion
from ..._interpreter import chosen, widened
from ..._runtime import Edit, Misfit, Value, echo_p
from ..execution.run import Binding, Mode, Run, blank
from ..execution.schedule import Plan
from ..graph.graph import GraphSetting, Op, Var, is_complex, is_float
from ..graph.links import Link
from ..graph.masks import ALL, NONE, Mask
from ..graph.rule import Known, Obstacle, State, Step, register, rule_of
from ..lowering.normalise import normalise
from ..planner.plan import plan
from .elementwise import Elementwise
from .movement import Identity, passing

Pair = tuple[Var, Var, Mask]


class _Sow(Identity):
    """Its operands may end in a predicate, and its results in a ticket."""

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        return (link for link in super().link(op) if link[0] < _leaves(op))

    def forward(self, op: Op, known: Known) -> list[Mask]:
        return [known(op.ins[i]) if i < _leaves(op) else NONE for i in range(len(op.outs))]

    def linear(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        return [*args[: _leaves(op)], *map(blank, op.outs[_leaves(op) :])]

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        while pairs := self._pairs(op, state):
            yield self._step(op, pairs, state)

    def _step(self, op: Op, pairs: list[Pair], state: State) -> Step:
        sources = {x: y for x, y, _ in pairs}
        others = [(x, state.known(x)) for x in op.ins if x not in sources]
        made = [(y, ALL) for x, y in zip(op.ins, op.outs, strict=False) if state.known(x) is ALL]
        made = [(y, mask) for y, mask in made if y in op.outs[: _leaves(op)]]

        def solve(run: Run) -> None:
            planted, terms = _sown(run, op, pairs, [sources.get(x, x) for x in op.ins], -1)
            for y, _ in made:
                run.write(y, Binding(planted[y], run.binding(y).terms))
            for x, y, mask in pairs:
                own = run.terms(y) + terms[y] if y in terms else run.binding(y).terms
                run.write(x, Binding(planted[y], own), mask)

        def measure(run: Run) -> None:
            terms: dict[Var, Any] = {}
            if op.out not in run.pieces:
                planted, terms = _sown(run, op, pairs, op.ins, 1)
                for y, value in planted.items():
                    run.write(y, Binding(value))
            for x, y, mask in pairs if run.mode.per_element else ():
                run.hand_on(y, run.terms(x) + terms[y] if y in terms else run.terms(x), mask)

        step = passing(op, pairs)
        step.solve, step.measure, step.gives, step.consults = solve, measure, made, others
        return step


def _leaves(op: Op) -> int:
    return op.params["sown"].tree.num_leaves if op.outs else 0


def _sown(
    run: Run, op: Op, pairs: list[Pair], operands: Sequence[Var], sign: int
) -> tuple[dict[Var, Any], dict[Var, Any]]:
    """Runs the site, and adds `sign` times the log-determinant of its plant to the ledger.

    Returns its results and, if the mode keeps them apart, their terms instead.
    """
    args, sown = [run.read(var) for var in operands], op.params["sown"]
    passed = {y for _, y, mask in pairs if mask is ALL and (is_float(y) or is_complex(y))}
    if not (run.mode.log_det and passed):
        return dict(zip(op.outs, run.apply(op, args), strict=True)), {}
    ticketed = dataclasses.replace(op, params={"sown": sown.but(ticketed=True)})
    outs, count = run.apply(ticketed, args), _leaves(op)
    unknown = tuple(y in passed for y in op.outs[:count])
    recipe = _LogDet(unknown, run.mode, op.setting.solvers, op.setting.assume)
    terms = echo_p.bind(outs[-1], *args[:count], sown=sown, recipe=recipe, lost="")
    results = dict(zip(op.outs, outs, strict=False))
    if run.mode.per_element:
        ys = chosen(unknown, op.outs[:count])
        return results, {y: sign * own for y, own in zip(ys, terms, strict=True)}
    run.add(op, sign * terms[0])
    return results, {}


@dataclasses.dataclass(frozen=True)
class _LogDet:
    """The recipe of an echo: log|det| of the plant in the `unknown` leaves, or NaN if invalid."""

    unknown: tuple[bool, ...]
    mode: Mode
    solvers: tuple[Any, ...]
    assume: frozenset[str]

    def __call__(self, edit: Edit, *operands: Any) -> Sequence[Any]:
        with usual_promotion(), widened(self.mode.dtype == jnp.float64):
            jaxpr = _jax.trace(edit, [jax.typeof(x) for x in operands])
            jaxpr, outer = self._without_outer_plants(jaxpr)
            found = self._planned(jaxpr)
            run = found.measure(self.mode._replace(mends=False), list(map(Binding, operands)))
            edited = [run.read(var) for var in found.graph.outputs]
            ys, (total, ok) = chosen((False, *self.unknown), found.graph.outputs), run.ledger()
            axes = _jax.varying_axes(operands)
            terms = [run.terms(y) for y in ys] if self.mode.per_element else [total]
            terms = [_jax.vary(jnp.where(ok, own, jnp.nan), axes) for own in terms]
            if outer is None:
                return terms
            further = echo_p.bind(*edited, **dict(outer, recipe=self))
            return list(map(jnp.add, terms, further))

    def _without_outer_plants(self, closed: Any) -> tuple[Any, Any]:
        """Cuts off the echo that an edit ends in if harvests further out may plant too.

        Returns a jaxpr that gives that echo's operands, and its parameters, or None without one.
        """
        jaxpr, consts = _jax.hoist_consts(closed)
        eqns, outvars, outer = jaxpr.eqns, [jaxpr.invars[len(consts)], *jaxpr.outvars], None
        last = eqns[-1] if eqns else None
        if last and last.params.get("recipe") == Value() and last.outvars == list(jaxpr.outvars):
            eqns, outvars, outer = eqns[:-1], last.invars, last.params
        info = jaxpr.debug_info.with_unknown_names()
        own = jaxpr.replace(eqns=eqns, outvars=outvars, debug_info=info)
        run = functools.partial(_jax.evaluate, own, *consts)
        return _jax.trace(run, closed.in_avals), outer

    def _planned(self, jaxpr: Any) -> Plan:
        unknown = (False, *self.unknown)
        inputs = [Var(aval, live) for aval, live in zip(jaxpr.in_avals, unknown, strict=True)]
        widest = tuple(var.dtype for var in inputs if var.live)
        graph = normalise(jaxpr, inputs, GraphSetting(self.solvers, self.assume, widest))
        credit = [ALL if live else NONE for live in unknown]
        found = plan(graph, [~mask for mask in credit], credit)
        cure = (
            "Plant an invertible edit, or plant in a value that only steers a layer, such as a "
            "conditioner's. `jh.inverse` alone takes any plant."
        )
        if not found.complete or found.surplus:
            why = "".join(f" ({o.op}: {o.reason})" for o in found.obstacles[:1])
            raise Misfit(
                "a log-determinant passes through it, and its plant could not be proved to be "
                f"one-to-one{why}. {cure}"
            )
        ops = (op for step in found.steps for op in step.ops)
        in_place = all(isinstance(rule_of(op), Elementwise | Identity) for op in ops)
        if self.mode.per_element and (found.mixes or not in_place):
            raise Misfit(
                "with `reduce_ildj=False` each element has a term of its own, but its plant moves "
                "or mixes elements. Use `event_ndims` for a log-determinant per example."
            )
        return found


register(_Sow(), "sow")
