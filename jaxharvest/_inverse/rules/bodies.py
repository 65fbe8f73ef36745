"""What the rules of higher-order primitives share. Each body gets a graph and a plan of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from ..execution.run import Binding, Mode, Run
from ..execution.schedule import Plan
from ..graph.graph import Graph, Op, Var
from ..graph.masks import ALL, NONE, Mask
from ..graph.rule import Known, Obstacle, Part, Step
from ..planner.plan import plan


def sure_masks(variables: Sequence[Var], mask_of: Known) -> list[Mask]:
    """A body cannot see the traced predicates outside it, so it gets what holds for any value."""
    return [mask_of(var).surely for var in variables]


def is_settled(plan: Plan) -> bool:
    """Whether a body's plan solves something, and strands no credit that a later step needs."""
    return any(plan.solved) and (plan.complete or not plan.surplus)


def failure(op: Op, plans: Sequence[Plan], reason: str, expandable: Any = None) -> Obstacle:
    """The obstacle inside a body, if there is one, and else this reason."""
    inner = [obstacle for plan in plans for obstacle in plan.obstacles]
    worst = max(inner, key=lambda o: o.lossy, default=Obstacle(op, False, reason))
    inside = next((o.expandable for o in inner if o.expandable), None)
    return worst._replace(expandable=inside or expandable)


def parts(variables: Sequence[Var], masks: Sequence[Mask]) -> list[Part]:
    return [(var, mask) for var, mask in zip(variables, masks, strict=True) if mask]


def distinct(solves: Sequence[Part]) -> bool:
    """Whether no operand is solved for twice, which would waste credit."""
    return len({var for var, _ in solves}) == len(solves)


def bindings(
    run: Run, variables: Sequence[Var], masks: Sequence[Mask] | None = None
) -> list[Binding | None]:
    """The bindings of the variables that have some element in their mask."""
    pairs = zip(variables, masks or [ALL] * len(variables), strict=True)
    return [run.carried(var) if mask else None for var, mask in pairs]


def store(run: Run, variables: Sequence[Var], masks: Sequence[Mask], values: Sequence[Any]) -> None:
    for var, mask, binding in zip(variables, masks, values, strict=True):
        if mask:
            run.write(var, binding, mask)


def store_results(run: Run, op: Op, values: Sequence[Binding]) -> None:
    """Keeps the results of a forward run, unless an earlier step has run the operation."""
    if op.out not in run.pieces:
        store(run, op.outs, [ALL] * len(op.outs), values)


def running_ahead(
    body: Graph, known: Sequence[Mask], free: Sequence[Mask], mode: Mode
) -> Callable[[Sequence[Binding | None]], list[Binding | None]]:
    """One step of a loop, for the `free` elements of its carry alone, and without its effects.

    Those elements follow from the `known` ones of the body's inputs, so they need no solving.
    """
    carry = body.outputs[: len(free)]
    wanted = [var for var, _ in parts(carry, free)]
    ahead = plan(body, known, [NONE] * len(body.outputs), wanted, silent=True)
    return lambda ins: bindings(ahead.solve(mode, ins, [None] * len(body.outputs)), carry, free)


# The known and the solved elements of each operand, and the credited ones of each result.
Masks = tuple[Sequence[Mask], Sequence[Mask], Sequence[Mask]]


def body_step(op: Op, plans: Sequence[Plan], masks: Masks, solve: Any, measure: Any) -> Step:
    reads, solves, spends = map(parts, (op.ins, op.ins, op.outs), masks)
    mixes = any(plan.mixes for plan in plans)
    wastes = any(plan.surplus for plan in plans) or not distinct(solves)
    return Step([op], spends, solves, solve, measure, reads, mixes=mixes, wastes=wastes)


def call_step(op: Op, plans: Sequence[Plan], masks: Masks, bind: Callable[..., Any]) -> Step:
    """The step of an operation that runs one of its bodies once, on its last operands.

    `bind(run, body, *args)` applies the operation's primitive, and returns results and a ledger.
    `body(plan, *args)` gives a `Run` of one body, and its results. The `args` are the body's inputs
    and, in the inverse, its outputs.
    """
    skipped = len(op.ins) - len(plans[0].graph.inputs)
    operands, known, solved = op.ins[skipped:], masks[0][skipped:], masks[1][skipped:]

    def through(run: Run, *args: Any) -> Any:
        guarded = []

        def body(plan: Plan, ins: Any, *outs: Any) -> Any:
            inner = (plan.solve if outs else plan.measure)(run.mode, ins, *outs)
            guarded.append(inner.is_guarded)
            made = (plan.graph.inputs, plan.solved) if outs else (plan.graph.outputs, None)
            return inner, bindings(inner, *made)

        results, ledger = bind(run, body, *args)
        run.absorb(ledger, any(guarded))
        return results

    def solve(run: Run) -> None:
        ins, outs = bindings(run, operands, known), bindings(run, op.outs, masks[2])
        store(run, operands, solved, through(run, ins, outs))

    def measure(run: Run) -> None:
        store_results(run, op, through(run, bindings(run, operands)))

    return body_step(op, plans, masks, solve, measure)
