"""The rules for `cond`, `scan` and linear solves.

The inverse of a `cond` or a `scan` is the same primitive, with the inverse of each body.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import lax

from ..._program import bodies_of, scan_like
from ..execution.run import Binding, Run, RunLedger
from ..execution.schedule import Plan
from ..facts.constants import constant
from ..graph.evaluation import original
from ..graph.graph import Graph, Op, Var
from ..graph.links import Axes
from ..graph.masks import ALL, NONE, Mask, all_same
from ..graph.rule import OR_CUSTOM, InverseRule, Known, Obstacle, State, Step, register
from ..lowering.normalise import inputs_like, normalise
from ..planner.plan import plan, surely_computable
from .bodies import (
    bindings,
    body_step,
    call_step,
    failure,
    is_settled,
    parts,
    running_ahead,
    store,
    store_results,
    sure_masks,
)
from .filling import WRITES, Fill, LoopIndices

# A scan that cannot be undone as a loop is unrolled, if that takes no more operations than this.
MAX_UNROLLED = 4096


def _branches(op: Op) -> list[Graph]:
    jaxprs = [body.jaxpr for body in bodies_of(op.origin.eqn)]
    return [normalise(jaxpr, inputs_like(jaxpr, op.ins[1:]), op.setting, op) for jaxpr in jaxprs]


class _CondRule(InverseRule):
    def forward(self, op: Op, known: Known) -> list[Mask]:
        if known(op.ins[0]) is not ALL:
            return [NONE] * len(op.outs)
        given = sure_masks(op.ins[1:], known)
        each = [surely_computable(graph, given) for graph in op.cached(_branches)]
        return [functools.reduce(Mask.__and__, masks) for masks in zip(*each, strict=True)]

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        index, *operands = op.ins
        if state.known(index) is not ALL:
            reason = "its predicate depends on the value that is being solved for"
            yield Obstacle(op, False, reason, expandable=op.origin.eqn)
            return
        known, credit = sure_masks(operands, state.known), sure_masks(op.outs, state.credit)
        plans = [plan(graph, known, credit) for graph in op.cached(_branches)]
        solved = plans[0].solved
        if not all(is_settled(p) and all_same(p.solved, solved) for p in plans):
            expandable = op.origin.eqn if constant(index) is not None else None
            yield failure(op, plans, "its branches determine different elements", expandable)
            return

        def bind(run: Run, body: Any, *args: Any) -> Any:
            def branch(plan: Plan) -> Any:
                inner, results = body(plan, *args)
                return results, inner.typed_ledger(op)

            return lax.switch(run.read(index), [functools.partial(branch, p) for p in plans])

        yield call_step(op, plans, ([ALL, *known], [NONE, *solved], credit), bind)


class _ScanArgs(NamedTuple):
    """One item for each operand or result of a scan. The `rows` are its xs or its ys."""

    consts: list[Any]
    carry: list[Any]
    rows: list[Any]

    def flat(self) -> list[Any]:
        return [*self.consts, *self.carry, *self.rows]


def _steps_of(var: Var) -> Axes:
    """The link from a scanned array to one of its rows."""
    return Axes(var.shape, var.shape[1:], [None, *range(len(var.shape) - 1)])


class _ScanLoop:
    """Plans a scan by one step of it. A mask of its xs or ys holds for every row."""

    def __init__(self, op: Op) -> None:
        self.op, ((jaxpr, _, _, self._carry),) = op, bodies_of(op.origin.eqn)
        self.ins, self.outs = self.split(op.ins), self.split(op.outs, results=True)
        inputs = inputs_like(jaxpr, [*self.ins.consts, *self.outs.carry, *self.ins.rows])
        _, carry, rows = self.split(inputs)
        for var in carry:
            var.live, var.outer = True, None
        for var in (*carry, *rows):
            var.is_copy = False
        self.body = normalise(jaxpr, inputs, op.setting, op)

    def split(self, flat: Sequence[Any], results: bool = False) -> _ScanArgs:
        consts, carry, flat = 0 if results else self._carry.start, len(self._carry), list(flat)
        return _ScanArgs(flat[:consts], flat[consts : consts + carry], flat[consts + carry :])

    def per_step(self, variables: _ScanArgs, masks: Known) -> _ScanArgs:
        rows = [_steps_of(var).push(masks(var).surely) for var in variables.rows]
        consts, carry = (sure_masks(own, masks) for own in variables[:2])
        return _ScanArgs(consts, carry, rows)

    def computable(self, known: _ScanArgs) -> _ScanArgs:
        """What every step can compute, going forwards."""
        while True:
            outs = self.split(surely_computable(self.body, known.flat()), results=True)
            carry = list(map(Mask.__and__, known.carry, outs.carry))
            if all_same(carry, known.carry):
                return outs._replace(carry=carry)
            known = known._replace(carry=carry)

    def run(self, run: Run, step: Any, carry: Any, rows: Any, backwards: bool = False) -> Any:
        """Scans `step(carry, rows) -> (run of the body, carry, rows)`, and keeps its ledgers."""
        guarded = []

        def with_ledger(carry: Any, rows: Any) -> Any:
            inner, carry, rows = step(carry, rows)
            guarded.append(inner.is_guarded)
            return carry, (rows, inner.ledger())

        carry, (rows, ledger) = scan_like(self.op.params, with_ledger, carry, rows, backwards)
        run.absorb(ledger, guarded[0])
        return carry, rows

    def measure(self, plan: Plan, run: Run) -> None:
        consts, carry, xs = (bindings(run, own) for own in self.ins)

        def step(carry: Any, xs: Any) -> Any:
            inner = plan.measure(run.mode, [*consts, *carry, *xs])
            return inner, *self.split(bindings(inner, self.body.outputs), results=True)[1:]

        carry, ys = self.run(run, step, carry, xs)
        store_results(run, self.op, [*carry, *ys])

    def forwards(self, known: _ScanArgs, credit: _ScanArgs, state: State) -> Step | Plan:
        """From a known first carry and the ys, solves for the xs."""
        outputs = self.split(self.body.outputs, results=True)
        credit = credit._replace(carry=[NONE] * len(credit.carry))
        found = plan(self.body, known.flat(), credit.flat(), wanted=outputs.carry)
        solved = self.split(found.solved)
        if (
            not is_settled(found)
            or any(solved.consts)
            or any(found.known[v] is not ALL for v in outputs.carry)
        ):
            return found

        new = [NONE if state.credit(var) else ALL for var in self.outs.carry]

        def solve(run: Run) -> None:
            consts, carry, xs = map(functools.partial(bindings, run), self.ins, known)

            def step(carry: Any, rows: Any) -> Any:
                inner = found.solve(
                    run.mode, [*consts, *carry, *rows[0]], [*[None] * len(carry), *rows[1]]
                )
                xs = bindings(inner, self.split(self.body.inputs).rows, solved.rows)
                return inner, bindings(inner, outputs.carry), xs

            carry, xs = self.run(run, step, carry, (xs, bindings(run, self.outs.rows, credit.rows)))
            store(run, self.ins.rows, solved.rows, xs)
            store(run, self.outs.carry, new, carry)

        step = self._step(found, known, credit, solved, solve)
        step.gives = parts(self.outs.carry, new)
        step.mixes |= not all_same(self.computable(known).carry, known.carry)
        return step

    def backwards(self, known: _ScanArgs, credit: _ScanArgs) -> Step | Plan:
        """From the last carry and the ys, solves for the first carry and the xs."""
        # Some carries, such as counters, follow from their first value. Those are run ahead.
        free = self.computable(known).carry
        given = known._replace(carry=free)
        credit = credit._replace(carry=list(map(Mask.__sub__, credit.carry, free)))
        found = plan(self.body, given.flat(), credit.flat())
        solved = self.split(found.solved)
        if not is_settled(found) or any(solved.consts) or not all_same(solved.carry, credit.carry):
            return found
        inputs = self.split(self.body.inputs)
        new = solved._replace(carry=list(map(Mask.__sub__, solved.carry, known.carry)))

        def solve(run: Run) -> None:
            consts, first, xs = map(functools.partial(bindings, run), self.ins, given)
            last, ys = map(functools.partial(bindings, run), self.outs[1:], credit[1:])

            def step(carry: Any, rows: Any) -> Any:
                inner = found.solve(run.mode, [*consts, *rows[0], *rows[1]], [*carry, *rows[2]])
                return inner, *map(functools.partial(bindings, inner), inputs[1:], solved[1:])

            ahead = self._run_ahead(run, given, consts, first, xs) if any(free) else first
            carry, xs = self.run(run, step, last, (ahead, xs, ys), backwards=True)
            store(run, [*self.ins.carry, *self.ins.rows], [*new.carry, *new.rows], [*carry, *xs])

        step = self._step(found, given, credit, new, solve)
        step.wastes |= not all_same(new.carry, solved.carry)
        return step

    def _run_ahead(self, run: Run, known: _ScanArgs, consts: Any, first: Any, xs: Any) -> Any:
        """Each step's value of the carries that need no solving."""
        advance = running_ahead(self.body, known.flat(), known.carry, run.mode)

        def step(carry: Any, xs: Any) -> Any:
            return advance([*consts, *carry, *xs]), carry

        return scan_like(self.op.params, step, first, xs)[1]

    def _step(
        self, found: Plan, known: _ScanArgs, credit: _ScanArgs, solved: _ScanArgs, solve: Any
    ) -> Step:
        masks = known.flat(), solved.flat(), credit.flat()
        return body_step(self.op, [found], masks, solve, functools.partial(self.measure, found))


def is_short(op: Op) -> bool:
    """Whether a scan may be unrolled."""
    return op.params["length"] * len(op.cached(_ScanLoop).body.ops) <= MAX_UNROLLED


def stepwise(op: Op, state: State) -> Step | Obstacle:
    """Undoes a scan by a scan."""
    loop, plans = op.cached(_ScanLoop), []
    known, credit = loop.per_step(loop.ins, state.known), loop.per_step(loop.outs, state.credit)
    starts = known.carry and all(mask is ALL for mask in known.carry)
    if op.params["length"]:
        found = loop.forwards(known, credit, state) if starts else loop.backwards(known, credit)
        if isinstance(found, Step):
            return found
        plans.append(found)
    reason = "neither its first carry nor its last is known throughout"
    obstacle = failure(op, plans, reason, op.origin.eqn if is_short(op) else None)
    if is_short(op) or obstacle.lossy:
        return obstacle
    return obstacle._replace(
        reason=f"{obstacle.reason}, and the loop around it is too long to write out, at "
        f"more than {MAX_UNROLLED} operations",
        remedy="If each step updates one element, scan over the elements" + OR_CUSTOM,
    )


class _ScanRule(InverseRule):
    def _fills(self, op: Op) -> dict[int, Fill]:
        ends = (original(var).producer for var in op.cached(_ScanLoop).body.outputs)
        return (
            op.cached(LoopIndices).fills if any(end and end.name in WRITES for end in ends) else {}
        )

    def forward(self, op: Op, known: Known) -> list[Mask]:
        if not any(map(known, op.ins)):
            return [NONE] * len(op.outs)
        loop = op.cached(_ScanLoop)
        results = loop.computable(loop.per_step(loop.ins, known)).flat()
        for i, fill in self._fills(op).items():
            results[i] |= known(loop.ins.carry[i]).surely - Mask.where(fill.written)
        return results

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        found = stepwise(op, state)
        # If the loop fills an array, each step would be undone as a map of the whole array. The
        # solver in `solvers/autoregressive/loops.py` does better.
        if isinstance(found, Obstacle) or op.setting.affine_only or not self._fills(op):
            yield found


class _LinearSolve(InverseRule):
    """`custom_linear_solve` solves `A y = x`. Its inverse is its `matvec`, which applies A."""

    def _count(self, op: Op) -> int:
        return sum(op.params["const_lengths"])

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return not any(unknown[: self._count(op)])

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        matvec, consts = op.params["jaxprs"].matvec, op.ins[: op.params["const_lengths"].matvec]
        xs = op.ins[self._count(op) :]
        ys = op.outs[: len(xs)]
        if any(state.known(var) is not ALL for var in op.ins[: self._count(op)]):
            yield Obstacle(op, False, "its matrix depends on the unknown value")
            return
        if any(state.known(x) or state.credit(y) is not ALL for x, y in zip(xs, ys, strict=True)):
            yield Obstacle.partly_known(op)
            return
        inputs = inputs_like(matvec, [*consts, *ys])
        for var in inputs[len(consts) :]:
            var.outer, var.is_copy = None, False
        known = [ALL] * len(consts) + [NONE] * len(ys)
        found = plan(normalise(matvec, inputs, op.setting, op), known, [ALL] * len(ys))
        if not found.complete:
            yield failure(op, [found], "its linear map is singular")
            return

        def product(run: Run) -> list[Binding | None]:
            inner = found.measure(run.mode, bindings(run, [*consts, *ys]))
            log_det, ok = inner.ledger()
            run.absorb(RunLedger(-log_det, ok), inner.is_guarded)
            return bindings(inner, found.graph.outputs)

        def measure(run: Run) -> None:
            run.evaluate(op)
            product(run)

        whole = [ALL] * len(xs)
        solve = lambda run: store(run, xs, whole, product(run))  # noqa: E731
        reads = parts(consts, known[: len(consts)])
        yield Step([op], parts(ys, whole), parts(xs, whole), solve, measure, reads, mixes=True)


register(_CondRule(), "cond")
register(_ScanRule(), "scan")
register(_LinearSolve(), "custom_linear_solve")
