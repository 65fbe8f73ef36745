"""Chooses among the routes from surplus outputs to an input.

From `(x, tanh(W @ x))` the first output gives `x` exactly. The second may saturate, and its matrix
may be singular or amplify rounding, so it should only be checked.
"""

import contextlib

from ..execution.schedule import Plan
from ..graph.graph import Graph, Op, Var
from ..graph.masks import ALL, TangledError
from ..graph.primitives import COPIES, PRODUCTS
from ..graph.rule import State, Step
from .affine import affine_step
from .regions import regions_of


def _weight(op: Op) -> int:
    """A rough measure of the accuracy that undoing an operation may lose."""
    if op.name in COPIES:
        return 0
    return 64 if op.name in PRODUCTS else 1 if op.name in ("add", "sub", "neg", "mul") else 4


def cost(plan: Plan) -> int:
    return sum(max(map(_weight, step.ops)) for step in plan.steps)


def ranks(graph: Graph) -> dict[Op, int]:
    """The lighter an operation's best route from the inputs, the higher its rank."""
    distances, lengths = dict[Var, int](), dict[Op, int]()
    for op in graph.ops:
        nearest = min((distances.get(var, 0) for var in op.ins if var.live), default=0)
        lengths[op] = nearest + _weight(op)
        distances.update(dict.fromkeys(op.outs, lengths[op]))
    return {op: i for i, op in enumerate(sorted(graph.ops, key=lambda op: -lengths[op]))}


def joint(op: Op, state: State) -> Step | None:
    """Solves several products with one unknown by least squares, which beats any one of them."""
    if op.name not in PRODUCTS:
        return None
    users = (own for var in op.ins if state.known(var) is not ALL for own in var.consumers)
    roots = [own for own in dict.fromkeys(users) if own.name in PRODUCTS and state.credit(own.out)]
    with contextlib.suppress(TangledError):
        for region in regions_of(roots, state) if len(roots) > 1 else ():
            if len(region.rows) == len(roots):
                return step if isinstance(step := affine_step(region, state), Step) else None
    return None
