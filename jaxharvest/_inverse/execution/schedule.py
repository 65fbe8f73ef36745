"""Puts a plan's steps in order with the forward operations that they need, and runs them.

The planner counts an element as known as soon as it *could* be computed. It is computed only when a
step reads it. By then its whole array usually can be, so a coupling's network runs once.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ... import _jax
from ..._program import bodies_of, has_custom_rule
from ..facts.bounds import may_be_singular
from ..graph.graph import Agenda, Graph, Op, OpOrigin, Var
from ..graph.masks import ALL, NONE, Mask, TangledError
from ..graph.rule import InverseRule, Known, Obstacle, Part, Step, forward, register, rule_of
from ..lowering.effects import belatedly, must_wait, quietly
from .run import Binding, Mode, Run


class PlanAction(NamedTuple):
    """Some work, under the source line of `op`. It is `plain` if it just evaluates all of `op`."""

    op: Op
    do: Callable[[Run], None]
    plain: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """What the planner made of a graph.

    Attributes:
        solved: The elements of each input that the steps determine.
        known: Those of each input and output that are known by the end.
        surplus: Whether some credit did not reach an input, so that outputs depend on each other.
        obstacles: What stands in the way of the rest.
        mixing: An operation that makes some element depend on several of the inputs.
        piecemeal: The operations that the plan undoes in parts or along with others. They refuse
            plants, which the log-determinant would miss.
    """

    graph: Graph
    steps: list[Step]
    actions: list[PlanAction]
    solved: list[Mask]
    known: dict[Var, Mask]
    surplus: bool
    obstacles: list[Obstacle]
    mixing: Op | None
    piecemeal: frozenset[Op]

    @property
    def mixes(self) -> bool:
        return self.mixing is not None

    @property
    def complete(self) -> bool:
        return all(self.known[var] is ALL for var in self.graph.inputs)

    def detached(self) -> "Plan":
        """The same plan, to run on its caller's mesh and not on the one that it was traced on."""
        bare = [a._replace(op=dataclasses.replace(a.op, origin=OpOrigin())) for a in self.actions]
        return dataclasses.replace(self, actions=bare)

    def solve(
        self, mode: Mode, ins: Sequence[Binding | None], outs: Sequence[Binding | None]
    ) -> Run:
        """Runs from the outputs and the known inputs to the other inputs."""
        run = _started(mode, [*self.graph.inputs, *self.graph.outputs], [*ins, *outs])
        _perform(self.actions, run)
        return run

    def measure(self, mode: Mode, ins: Sequence[Binding | None]) -> Run:
        """Runs the program forwards, and takes the log-determinant on the way."""
        run = _started(mode, self.graph.inputs, ins)
        _perform(_forwards(self.graph, self.steps, self.piecemeal), run)
        return run


def evaluate(graph: Graph, mode: Mode, ins: Sequence[Binding]) -> list[Any]:
    """Runs a graph forwards once more, without its effects."""
    run = _started(mode, graph.inputs, ins)
    quiet = dataclasses.replace(graph, effects=[])
    _perform([_quiet(a) if a.op.effects else a for a in _forwards(quiet, [], frozenset())], run)
    return [run.read(var) for var in graph.outputs]


def _started(mode: Mode, variables: Sequence[Var], bindings: Sequence[Binding | None]) -> Run:
    run = Run(mode)
    for var, binding in zip(variables, bindings, strict=True):
        if binding is not None:
            run.write(var, binding)
    return run


def _perform(actions: Sequence[PlanAction], run: Run) -> None:
    for _, group in itertools.groupby(actions, lambda action: id(action.op.origin.remat)):
        together = list(group)
        if remat := together[0].op.origin.remat:
            _checkpointed(together, run, remat.eqn.params)
        else:
            _in_turn(together, run)


def _in_turn(actions: Sequence[PlanAction], run: Run) -> None:
    for op, do, plain in actions:
        # A `tap` around the inversion must not take such work for that of the function's scopes.
        hides = not plain and _jax.keeping_scopes.value
        with _jax.marked("undone") if hides else contextlib.nullcontext(), op.origin.entered():
            do(run)


def _checkpointed(actions: Sequence[PlanAction], run: Run, params: Any) -> None:
    """Runs under `jax.checkpoint` the actions whose operations were under one."""
    written, guarded = {}, []

    def body() -> Any:
        inner = run.fork()
        _in_turn(actions, inner)
        new = {v: pieces for v, pieces in inner.pieces.items() if pieces is not run.pieces.get(v)}
        written.update({v: [p._replace(array=None) for p in ps] for v, ps in new.items()})
        guarded.append(inner.is_guarded)
        return [[piece.array for piece in pieces] for pieces in new.values()], inner.ledger()

    prevent_cse = params["prevent_cse"] is not False
    bindings, ledger = jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])()
    for (var, pieces), arrays in zip(written.items(), bindings, strict=True):
        run.put(var, [p._replace(array=a) for p, a in zip(pieces, arrays, strict=True)])
    run.absorb(ledger, guarded[0])


def _quiet(action: PlanAction) -> PlanAction:
    return action._replace(do=functools.partial(quietly, action.do))


def _effects_alone(op: Op) -> PlanAction:
    """Evaluates an operation only for its sows and prints."""

    def do(run: Run) -> None:
        if any(var.consumers for var in op.outs):
            belatedly(run.apply, op)
        else:
            run.apply(op)

    return PlanAction(op, do)


def _forwards(graph: Graph, steps: Sequence[Step], piecemeal: frozenset[Op]) -> list[PlanAction]:
    """Evaluates what the outputs, the effects and the steps need, in program order."""
    steps = [own for step in steps for own in step.forwards or [step]]
    at: dict[Op, list[Step]] = {}
    for step in steps:
        at.setdefault(step.ops[-1], []).append(step)
    undone = {op for step in steps for op in step.ops}
    needed, calls = set(undone), dict[Op, bool]()

    def need(variables: Iterable[Var]) -> None:
        stack = list(variables)
        while stack:
            var = stack.pop()
            if (op := var.shortcut) and op not in calls:
                calls[op] = undone.isdisjoint(op.covers) and read.isdisjoint(op.covers)
            op = op if op and calls[op] else var.producer
            if op and op not in needed:
                needed.add(op)
                stack.extend(op.ins)

    reads = [var for step in steps for var, _ in step.reads]
    read = {var.producer for var in reads if var.shortcut is None}
    need([*graph.outputs, *reads, *(var for op in undone for var in op.ins)])
    heard = {effect for op in needed for effect in op.effects}
    silent = [op for op in graph.effects if op not in heard]
    need(var for op in silent for var in op.ins)
    heard = {effect for op in needed for effect in op.effects}
    actions = [_effects_alone(op) for op in silent if op not in heard]
    covered = {effect for op in needed if op.name == "call" for effect in op.effects}
    for op in needed:
        own = [step.measure for step in at.get(op, [])] or [functools.partial(Run.evaluate, op=op)]
        for i, do in enumerate(own):
            repeats = op.effects and (i or (op in covered and op.name != "call"))
            if not piecemeal.isdisjoint(op.effects):
                do = functools.partial(belatedly, do)
            action = PlanAction(op, do, op not in undone and piecemeal.isdisjoint([op, *op.covers]))
            actions.append(_quiet(action) if repeats else action)
    return sorted(actions, key=lambda action: action.op.index)


class _InlinedCall(InverseRule):
    """The rule of a call whose body is in the graph. It can compute what the body can."""

    def forward(self, op: Op, known: Known) -> list[Mask]:
        masks = {var: known(var) for var in op.ins}
        for inner in op.covers:
            if inner.name != "call":
                made = forward(inner, lambda var: masks.get(var, NONE) if var.live else ALL)
                masks.update(zip(inner.outs, made, strict=True))
        return [masks[var] for var in op.outs]


register(_InlinedCall(), "call")


class Schedule:
    """Collects the actions of the inverse, and keeps track of which values they have made."""

    def __init__(self, graph: Graph, known: Known, silent: bool) -> None:
        self._graph, self._known, self._silent = graph, known, silent
        self.steps: list[Step] = []
        self.actions: list[PlanAction] = []
        self._have = {var: known(var) for var in graph.inputs}
        self._touched, self._heard = set(graph.effects) if silent else must_wait(graph), set[Op]()
        self._seen, self._piecemeal = set[Op](), set[Op]()
        # Some calls run their sites themselves, and the operations of their bodies have none.
        self._calls: dict[Op, list[Op]] = {}
        for call in graph.effects:
            for op in call.covers:
                self._calls.setdefault(op, []).append(call)

    def _has(self, var: Var) -> Mask:
        return ALL if var.value is not None else self._have.get(var, NONE)

    def receive(self, parts: Iterable[Part]) -> None:
        for var, mask in parts:
            self._have[var] = self._has(var) | mask

    def add(self, step: Step) -> None:
        keys = [(mask.key, ALL) for _, mask in (*step.spends, *step.solves) if mask.key]
        self.demand([*step.reads, *step.consults, *keys])
        op, solved = step.ops[-1], {var for var, mask in step.solves if mask is ALL}
        missing = [var for var in op.ins if self._has(var) is not ALL]
        whole = len(step.ops) == 1 and solved.issuperset(missing) and len(missing) <= len(solved)
        self._append(PlanAction(op, step.solve), step.ops, whole and not step.is_silent)
        self.receive([*step.solves, *step.gives])
        self.steps.append(step)

    def _append(self, action: PlanAction, ops: list[Op], whole: bool) -> None:
        """Only an operation's first run may have effects, and only if it sees every value."""
        effects = [effect for op in ops for effect in op.effects]
        entered = [call for op in ops for call in self._calls.get(op, ())]
        self._touched.update(entered)
        self._piecemeal.update(entered, () if whole else ops)
        self._piecemeal.update(e for e in effects if not whole or e in self._seen)
        self._seen.update(effects)
        audible = whole and self._touched.isdisjoint(effects)
        self._touched.update(effects)
        self._heard.update(effects if audible else ())
        self.actions.append(_quiet(action) if effects and not audible else action)

    def demand(self, parts: Iterable[Part]) -> None:
        """Schedules the forward operations that compute these known elements."""
        wanted: dict[Var, Mask] = {}
        pending = Agenda(-1)
        ops: dict[int, Op] = {}

        def want(var: Var, mask: Mask) -> None:
            known, had = self._known(var), self._has(var)
            for key in {mask.key, known.key} - {None}:
                want(key, ALL)
            try:
                missing = (mask & known) - had | wanted.get(var, NONE)
            except TangledError:
                missing = known
            if missing and (op := self._source(var, missing)):
                wanted[var] = missing
                if op.index not in ops:
                    ops[op.index] = op
                    pending.push([op])

        for part in parts:
            want(*part)
        while op := pending.pop():
            for part in zip(op.ins, self._needs(op, wanted), strict=True):
                want(*part)
        for _, op in sorted(ops.items()):
            self._compute(op, wanted)

    def _source(self, var: Var, missing: Mask) -> Op | None:
        """The operation to compute some elements with. A call is better than its inlined body."""
        call = var.shortcut
        if call and all(self._known(v) is ALL for v in call.ins):
            return call
        # A user's custom derivative must hold for a part of the call's results too.
        if call and has_custom_rule(call.origin.eqn.primitive) and bodies_of(call.origin.eqn):
            with contextlib.suppress(TangledError):
                if not missing - forward(call, self._known)[call.outs.index(var)]:
                    return call
        return var.producer

    def _needs(self, op: Op, wanted: dict[Var, Mask]) -> list[Mask]:
        if all(self._known(var) is ALL for var in op.ins):
            return [ALL] * len(op.ins)
        try:
            return rule_of(op).needs(op, [wanted.get(v, NONE) for v in op.outs], self._known)
        except TangledError:
            return [ALL] * len(op.ins)

    def _compute(self, op: Op, wanted: dict[Var, Mask]) -> None:
        had = [self._has(var) for var in op.ins]
        made = forward(op, self._has)
        if any(wanted.get(v, NONE) - self._has(v) - m for v, m in zip(op.outs, made, strict=True)):
            raise TangledError
        kept = [bool(self._has(var) - mask) for var, mask in zip(op.outs, made, strict=True)]
        filler = rule_of(op).filler
        if may_be_singular(op):
            op.setting.fragile.add(op)

        def do(run: Run) -> None:
            args = [run.read(var) for var in op.ins]
            for i, (var, mask) in enumerate(zip(op.ins, had, strict=True)):
                if mask is not ALL and filler and jnp.issubdtype(var.dtype, jnp.inexact):
                    args[i] = run.where(mask, args[i], filler)
            for var, mask, keeps, x in zip(op.outs, made, kept, run.apply(op, args), strict=True):
                if mask:  # Elements that were solved for keep their terms.
                    terms = run.binding(var).terms if var in run.pieces else None
                    run.write(var, Binding(x, terms), mask if keeps else ALL)

        whole = all(mask is ALL for mask in had)
        self._append(PlanAction(op, do, whole), [op], whole)
        self.receive(zip(op.outs, made, strict=True))

    def finish(
        self, solved: list[Mask], stranded: list[Var], obstacles: list[Obstacle], mixing: Op | None
    ) -> Plan:
        graph = self._graph
        if not self._silent and all(self._known(var) is ALL for var in graph.inputs):
            self._run_effects()
        known = {var: self._known(var) for var in (*graph.inputs, *graph.outputs)}
        surplus = bool(stranded) or any(step.wastes for step in self.steps)
        facts = solved, known, surplus, obstacles, mixing, frozenset(self._piecemeal)
        return Plan(graph, self.steps, self.actions, *facts)

    def _run_effects(self) -> None:
        late = [op for op in self._graph.effects if op not in self._heard]
        self._touched.update(late)
        for op in late:
            self.demand((var, ALL) for var in op.ins)
            self.actions.append(_effects_alone(op))
