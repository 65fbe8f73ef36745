"""Works out, from shapes and constants alone, the steps that lead from the outputs to the inputs.

Knowing a value is not enough for a log-determinant: each output must be used exactly once. So each
output element starts with one *credit*. A step spends k credits to determine k unknown elements,
which inherit them. Whatever can be computed forwards from known elements is known too, but has no
credit. If every credit ends on an input, the steps put the Jacobian in block-triangular form, so
the log-determinant is the sum of theirs.

The latest operation goes first, so that a layer is undone whole before the one under it is touched.
With surplus outputs there are several routes to an input, and the one that rounds least is taken.
"""

import collections
from collections.abc import Iterable, Sequence

from ..execution.schedule import Plan, Schedule
from ..facts.precision import hidden_cast
from ..graph.graph import Agenda, Graph, Op, Var
from ..graph.masks import ALL, NONE, Mask, TangledError, all_same
from ..graph.rule import OR_CUSTOM, Known, Obstacle, Part, Step, forward, rule_of
from . import routes
from .regions import solvers_for

# An autoregression can be undone a few elements at a time, but each pass adds to the program. After
# `_PATIENCE` passes a solver is asked to do the rest at once, and after `MAX_PASSES` we give up.
_PATIENCE, MAX_PASSES = 4, 256


def computable(graph: Graph, known: Sequence[Mask]) -> list[Mask]:
    """The elements of the outputs that can be computed from these of the inputs."""
    planner = Planner(graph, known)
    return [planner.known(var) for var in graph.outputs]


def surely_computable(body: Graph, known: Sequence[Mask]) -> list[Mask]:
    """The same for any value of a traced predicate, since a body's own are not known outside it."""
    return [mask.surely for mask in computable(body, known)]


def plan(
    graph: Graph,
    known: Sequence[Mask],
    credit: Sequence[Mask],
    wanted: Sequence[Var] = (),
    silent: bool = False,
) -> Plan:
    """Solves for as much of the inputs as these elements of the outputs allow.

    The plan also computes what is then known of the `wanted` variables. It has effects unless it
    is `silent`.
    """
    first = Planner(graph, known, silent)
    found = first.solve(credit, wanted)
    if found.surplus and found.complete and not first.tedious:
        other = Planner(graph, known, silent, choosy=True).solve(credit, wanted)
        as_good = other.complete and _solves_the_same(other, found)
        return other if as_good and routes.cost(other) <= routes.cost(found) else found
    if not first.tedious:
        return found
    # The passes before a region solver took over would be compiled for nothing.
    shorter = Planner(graph, known, silent, first.tedious).solve(credit, wanted)
    return shorter if _solves_the_same(shorter, found) else found


def _solves_the_same(a: Plan, b: Plan) -> bool:
    return a.surplus == b.surplus and all_same(a.solved, b.solved)


class Planner:
    """One try at a plan. An operation with credited results and unknown operands is *stuck*.

    Args:
        silent: Whether the plan leaves out sows and prints.
        tedious: The operations that an earlier attempt undid a few elements at a time.
        choosy: Whether to follow the route that rounds least, and not the latest operation.
    """

    def __init__(
        self,
        graph: Graph,
        known: Sequence[Mask],
        silent: bool = False,
        tedious: Iterable[Op] = (),
        choosy: bool = False,
    ) -> None:
        self._graph, self.tedious = graph, set(tedious)
        self._known = dict(zip(graph.inputs, known, strict=True))
        self._credit: dict[Var, Mask] = {}
        self._choosy, self._agenda = choosy, Agenda(-1, routes.ranks(graph) if choosy else {})
        self._passes = collections.Counter(dict.fromkeys(self.tedious, _PATIENCE))
        self._obstacles: dict[Op, Obstacle] = {}
        self._propagate(graph.ops)
        self._given = dict(self._known)
        self.schedule = Schedule(graph, self.known, silent)

    def known(self, var: Var) -> Mask:
        return self._known.get(var, NONE) if var.live else ALL

    def credit(self, var: Var) -> Mask:
        return self._credit.get(var, NONE)

    def solve(self, credit: Sequence[Mask], wanted: Sequence[Var] = ()) -> Plan:
        graph = self._graph
        self.schedule.receive(zip(graph.outputs, credit, strict=True))
        self._learn(list(zip(graph.outputs, credit, strict=True)))
        while True:
            while op := self._agenda.pop():
                self._undo(op)
            if not self._solve_region(self._stuck()):
                break
        self.schedule.demand((var, ALL) for var in wanted)
        inputs = set(graph.inputs)
        stuck = [self._obstacles[op] for op in self._stuck() if op in self._obstacles]
        return self.schedule.finish(
            solved=[self.credit(var) for var in graph.inputs],
            stranded=[var for var in self._credit if var not in inputs],
            obstacles=stuck or list(self._discards()),
            mixing=next((step.ops[-1] for step in self.schedule.steps if self._mixes(step)), None),
        )

    def _undo(self, op: Op) -> None:
        self._obstacles.pop(op, None)
        if not self._is_stuck(op):
            return
        if obstacle := hidden_cast(op, self.known):
            self._obstacles[op] = obstacle
            return
        if self._choosy and (step := routes.joint(op, self)) and self._accept(step, op):
            return
        if self._passes[op] == _PATIENCE and self._solve_region(self._stuck(), op):
            self.tedious.add(op)
            self._agenda.push([op])
            self._passes[op] += 1
            return
        if self._passes[op] >= MAX_PASSES:
            reason = f"it is autoregressive, with more than {MAX_PASSES} elements in turn"
            remedy = "Write the recurrence as a `jax.lax.scan`."
            self._obstacles[op] = Obstacle(op, False, reason, remedy)
            return
        steps = len(self.schedule.steps)
        try:
            for found in rule_of(op).backward(op, self):
                if not self._accept(found, op) and isinstance(found, Step):
                    break
        except TangledError:
            reason = "two traced predicates decide over the same elements"
            self._obstacles[op] = Obstacle(op, False, reason, "Use one `lax.cond`" + OR_CUSTOM)
        self._passes[op] += steps < len(self.schedule.steps)

    def _accept(self, found: Step | Obstacle, op: Op) -> bool:
        """Takes a step if it is allowed, and says whether it did. Otherwise notes the obstacle."""
        if isinstance(found, Step):
            keys = {mask.key for _, mask in (*found.spends, *found.solves) if mask.key}
            if keys and not op.setting.by_case:
                return False
            op.setting.predicates.update(keys)
            before, after = ({var.spread for var, _ in own} for own in (found.solves, found.spends))
            if before == after:
                self._take(found)
                return True
            reason = "its operand is the same on several devices, and its result is not"
            found = Obstacle(op, False, reason, "Split the input over the same mesh axes.")
        if not (op in self._obstacles and self._obstacles[op].expandable):
            self._obstacles[op] = found
        return False

    def _is_stuck(self, op: Op) -> bool:
        return any(map(self.credit, op.outs)) and any(self.known(v) is not ALL for v in op.ins)

    def _stuck(self) -> list[Op]:
        ops = {var.producer for var in self._credit if var.producer}
        return sorted(filter(self._is_stuck, ops), key=lambda op: -op.index)

    def _solve_region(self, stuck: list[Op], tedious: Op | None = None) -> bool:
        """Takes one step through several operations, which must mostly undo a `tedious` one."""
        explained = set[Op]()  # The most exact solver that has a reason gives it.
        for solver in solvers_for(stuck):
            earlier = set(explained)
            for found in solver(stuck, self):
                if isinstance(found, Obstacle):
                    explained.add(found.op)
                    if found.op not in earlier:
                        self._accept(found, found.op)
                elif tedious and not self._relieves(found, tedious):
                    continue
                elif self._accept(found, found.ops[-1]):
                    return True
        return False

    def _relieves(self, step: Step, op: Op) -> bool:
        spent = sum(mask.count(var.shape) for var, mask in step.spends if var in op.outs)
        return 2 * spent > sum(self.credit(var).count(var.shape) for var in op.outs)

    def _take(self, step: Step) -> None:
        self.schedule.add(step)
        for var, mask in step.spends:
            self._credit[var] = self.credit(var) - mask
            if not self._credit[var]:
                del self._credit[var]
        self._learn(step.solves)

    def _learn(self, parts: list[Part]) -> None:
        for var, mask in parts:
            if mask:
                self._known[var] = self.known(var) | mask
                self._credit[var] = self.credit(var) | mask
                self._agenda.push_producer(var)
        self._propagate(op for var, _ in parts for op in var.consumers)

    def _propagate(self, ops: Iterable[Op]) -> None:
        """Marks as known what these operations, and those after them, can now compute."""
        pending = Agenda(1)
        pending.push(ops)
        while op := pending.pop():
            if any(map(self.credit, op.outs)):
                self._agenda.push([op])
            if all(self.known(var) is ALL for var in op.outs):
                continue
            for var, mask in zip(op.outs, forward(op, self.known), strict=True):
                mask = mask if op.setting.by_case else mask.surely
                op.setting.predicates.update([mask.key] if mask.key else [])
                if (more := _grown(self.known(var), mask)) is not None:
                    self._known[var] = more
                    pending.push(var.consumers)

    def _mixes(self, step: Step) -> bool:
        """Whether it reads an element that depends on the input, besides those that it spends."""
        given: Known = lambda var: self._given.get(var, NONE).surely if var.live else ALL  # noqa: E731
        return step.mixes or any(mask - given(var) for var, mask in step.reads)

    def _discards(self) -> Iterable[Obstacle]:
        """With nothing stuck, an input stays unknown only if its way to the outputs is cut."""
        for op in self._graph.ops:
            unknown = any(self.known(var) is not ALL for var in op.ins)
            if unknown and op.outs and all(self.known(var) is ALL for var in op.outs):
                reason = "some elements of its operand have no effect on its result"
                reason += ", since their factor is zero" if op.name == "mul" else ""
                yield Obstacle(op, True, reason, "Return them too, or pass them as keywords.")
                return


def _grown(old: Mask, new: Mask) -> Mask | None:
    """The union of two masks, or None if that adds nothing to the old one."""
    try:
        return old | new if new - old else None
    except TangledError:
        return old | new.surely if new.surely - old else None
