"""Proves that a function of one number is monotone on an interval, which a `cdf` relies on.

Its plan is a chain of one-to-one steps. Such a step is monotone wherever it is continuous, so it is
enough to rule out poles and jumps. The operand of a pole is monotone by induction, and so keeps its
sign if it has the same one at both ends. A step that may jump judges itself (`Step.keeps_order`).
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...._base import UnsupportedError
from ...execution.run import QUIET, Run
from ...execution.schedule import Plan
from ...facts.bounds import bounds
from ...graph.graph import Op, Var
from ...graph.rule import live_masks, rule_of
from ...rules.elementwise import ScalarRule
from ..span import run_forwards


def keeps_order(plan: Plan, low: Any, high: Any, values: Sequence[Any] = ()) -> Any:
    """Whether the plan's function is monotone between two ends, given its other inputs' `values`.

    Coefficients for which the inverse is invalid everywhere are not looked for.
    """
    runs = [run_forwards(plan, QUIET, x, values) for x in inwards(low, high)]
    checks = [step.keeps_order(runs) for step in plan.steps if step.keeps_order]
    steps = {op: step for step in plan.steps for op in step.ops}
    for op in plan.graph.ops:
        if any(var.live for var in op.ins) and not (op in steps and steps[op].keeps_order):
            checks.append(_is_continuous(op, runs if op in steps else []))
    return functools.reduce(jnp.logical_and, checks, jnp.array(True))


def inwards(low: Any, high: Any) -> list[Any]:
    """The nearest floats inside two finite ends, at which there may be a pole or a jump."""
    return [jnp.where(jnp.isinf(a), a, jnp.nextafter(a, b)) for a, b in ((low, high), (high, low))]


def _is_continuous(op: Op, runs: Sequence[Run]) -> Any:
    """There are no `runs` for an operation that no step undoes, as in a `custom_inverse`."""
    if (pole := _pole(op)) and runs:
        a, b = (run.read(pole) for run in runs)
        return jnp.all((jnp.signbit(a) == jnp.signbit(b)) & ~jnp.isnan(a) & ~jnp.isnan(b))
    # A step goes through `tan` only if bounds keep it on one branch.
    smooth = isinstance(rule_of(op), ScalarRule) and (runs or op.name != "tan")
    affine = rule_of(op).is_affine(op, live_masks(op.ins))
    is_marker = op.name == "custom_inverse"
    if (pole or not (smooth or affine or is_marker)) and "monotone" not in op.setting.assume:
        raise UnsupportedError(
            f"Could not prove that the function is monotone, since {op} may jump. If it is "
            'monotone, pass `assume="monotone"`.'
        )
    return True


def _pole(op: Op) -> Var | None:
    """The operand at whose zero the operation may jump, unless its bounds keep it on one side."""
    negative = op.name == "integer_pow" and op.params["y"] < 0
    unsure = op.name in ("pow", "atan2") and not bounds(op.ins[1]).positive.all()
    if not (negative or unsure or op.name == "div"):
        return None
    var = op.ins[op.name == "div"]
    own = bounds(var)
    return var if var.live and not np.all((own.low >= 0) | (own.high <= 0)) else None
