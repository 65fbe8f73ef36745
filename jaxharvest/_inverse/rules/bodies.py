"""What the rules for operations with a body share. The body gets a plan of its own."""

from collections.abc import Sequence
from typing import Any

from ..._jax import Jaxpr
from ..execution.run import Binding, Run
from ..execution.schedule import Plan
from ..graph.graph import Graph, Op, Var
from ..graph.masks import ALL, Mask
from ..graph.rule import CUSTOM, Known, Obstacle, Part, State
from ..lowering.normalise import normalise


def body_of(op: Op, jaxpr: Jaxpr, inputs: list[Var], setting: Any = None) -> Graph:
    return normalise(jaxpr, inputs, setting or op.setting, op)


def known_masks(variables: Sequence[Var], known: Known) -> list[Mask]:
    """A body cannot see the predicates around it, so it gets what holds in every case."""
    return [known(var).surely for var in variables]


def credit_masks(variables: Sequence[Var], state: State) -> list[Mask]:
    return [state.credit(var).surely for var in variables]


def is_settled(plan: Plan) -> bool:
    """Whether a body's plan leaves no credit inside it that a later one would need."""
    return any(plan.solved) and (plan.complete or not plan.surplus)


def failure(op: Op, plans: Sequence[Plan], reason: str, expandable: Any = None) -> Obstacle:
    """The obstacle inside a body, if there is one, and else this reason."""
    inner = [obstacle for plan in plans for obstacle in plan.obstacles]
    worst = max(inner, key=lambda o: o.lossy, default=Obstacle(op, False, reason, CUSTOM))
    inside = next((o.expandable for o in inner if o.expandable), None)
    return worst._replace(expandable=inside or expandable)


def parts(variables: Sequence[Var], masks: Sequence[Mask]) -> list[Part]:
    return [(var, mask) for var, mask in zip(variables, masks, strict=True) if mask]


def distinct(solves: Sequence[Part]) -> bool:
    """An operand that is passed twice is solved for twice, which wastes credit."""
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
    """Going forwards. If an earlier step has run the operation, its results stand."""
    if op.out not in run.pieces:
        store(run, op.outs, [ALL] * len(op.outs), values)
