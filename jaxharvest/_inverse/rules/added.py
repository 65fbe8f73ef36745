"""Adds inverse rules for the primitives of other libraries. See docs/extending.md.

The planner trusts its steps, and a run reads zeros for a value that no step has made. So a slip in
a rule would give wrong numbers. An added rule is checked for each slip that shows in its shapes,
and formulas are also tried on a few numbers.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from ..._base import UsageError
from ..execution.run import Run
from ..facts.constants import evaluating
from ..graph.graph import Op, Var, is_float
from ..graph.masks import Mask
from ..graph.rule import RULES, InverseRule, Obstacle, State, Step
from .elementwise import ScalarRule
from .scalars import Chooser, ScalarInverse

_ADDED: set[str] = set()


def register_inverse(primitive: Primitive, rule: ScalarInverse | Chooser | InverseRule) -> None:
    """Says how to invert a new primitive. A later call for the same name replaces the rule."""
    if not isinstance(primitive, Primitive):
        raise UsageError(f"`register_inverse` takes a primitive first, but got {primitive!r:.60}.")
    if primitive.name in RULES and primitive.name not in _ADDED:
        raise UsageError(
            f"jaxharvest has a rule for a primitive named `{primitive.name}`. Give yours another "
            "name."
        )
    checked: Any
    if isinstance(rule, InverseRule):
        checked = copy.copy(rule)
        checked.backward = functools.partial(_checked_steps, rule)
    elif isinstance(rule, ScalarInverse) or (callable(rule) and not isinstance(rule, type)):
        checked = _CheckedFormulas(rule)
    else:
        raise UsageError(
            f"The rule of `{primitive.name}` must be a `ScalarInverse`, a function that returns "
            f"one, or an instance of `InverseRule`, but got {rule!r:.60}."
        )
    RULES[primitive.name] = checked
    _ADDED.add(primitive.name)


def _require(ok: Any, op: Op, duty: str) -> None:
    if not ok:
        raise UsageError(f"The inverse rule of {op} must {duty}. See docs/extending.md.")


class _CheckedFormulas(ScalarRule):
    def formulas(self, op: Op, i: int, mask: Mask) -> ScalarInverse | Obstacle:
        f = super().formulas(op, i, mask)
        _require(isinstance(f, ScalarInverse | Obstacle), op, "give formulas or an `Obstacle`")
        if isinstance(f, ScalarInverse) and is_float(op.ins[i]):
            _require(f.log_slope, op, "have a `log_slope`, even if that returns 0")
            fits = f.point is None or len(f.point) == len(op.ins) + 1
            _require(fits, op, "have a `point` of x, y and a value for each further operand")
            if f.point and is_float(op.out) and ("tried", i) not in op.memo:
                op.memo["tried", i] = slip = self._slip(op, i, f)
                _require(not slip, op, slip)
        return f

    def _slip(self, op: Op, i: int, f: ScalarInverse) -> str:
        """What the formulas get wrong near their `point`, if the primitive can run there.

        Slopes are differences, since a primitive's own derivative may be missing or a surrogate.
        """
        # Formulas that are chosen may hold for one branch, or for the known operands as they are.
        is_chosen, step = callable(self._inverse), 2.0**-7
        with contextlib.suppress(Exception), evaluating(), np.errstate(all="ignore"):
            x, _, *known = f.point or ()
            x = jnp.float32(x) + jnp.float32([-0.8, -0.3, -0.1, 0.1, 0.3, 0.8])
            known = [
                jnp.full_like(x, k if is_chosen else 1.25 * k)
                if is_float(var)
                else jnp.full_like(x, k, var.dtype)
                for k, var in zip(known, op.ins[:i] + op.ins[i + 1 :], strict=True)
            ]
            below, y, above = (
                op.apply(*known[:i], x + dx, *known[i:], **op.params)[0] for dx in (-step, 0, step)
            )
            left, right = np.log(np.abs([y - below, above - y]) / step)
            counts = (abs(left - right) < 0.05) & (np.abs(above - y) > 1e-4 * np.abs(y))
            counts &= np.asarray(f.source(x, *known) if f.source else True)
            counts &= np.asarray(f.usable(*known) if f.usable else True)
            slope = np.asarray(f.log_slope(x, y, *known))  # type: ignore[misc]
            slope = slope + (f.scale * np.log(np.abs(known[0])) if f.scale else 0)
            for name, got, want, tolerance in (
                ("inverse", np.asarray(f.inverse(y, *known)), np.asarray(x), step),
                ("log_slope", slope + 0 * left, (left + right) / 2, 0.03),
            ):
                wrong = counts & (abs(got - want) > tolerance)
                if wrong.any() and (not is_chosen or (wrong == counts).all()):
                    at = wrong.argmax()
                    return (
                        f"have the right `{name}`, but at x = {x[at]:.3g} that gives "
                        f"{got[at]:.3g} in the place of {want[at]:.3g}"
                    )
            wrong = counts & ~np.asarray(f.image(y, *known) if f.image else True)
            if wrong.any() and (not is_chosen or (wrong == counts).all()):
                at = wrong.argmax()
                return (
                    f"have the right `image`, but at x = {x[at]:.3g} that excludes y = {y[at]:.3g}"
                )
        return ""


def _checked_steps(rule: InverseRule, op: Op, state: State) -> Iterator[Step | Obstacle]:
    for step in rule.backward(op, state):
        if isinstance(step, Step):
            _check_parts(step, op, state)
            solved = [var for var, _ in step.solves]
            step.solve = _checked(step.solve, op, solved, "`run.write` each operand in `solve`")
            step.measure = _checked(step.measure, op, op.outs, "`run.evaluate(op)` in `measure`")
            step.mixes = True  # It hands on no terms, which `reduce_ildj=False` needs.
        yield step


def _check_parts(step: Step, op: Op, state: State) -> None:
    can_spend = all(var in op.outs and not mask - state.credit(var) for var, mask in step.spends)
    _require(can_spend, op, "spend only results that have `state.credit`")
    can_read = not any(mask - state.known(var) for var, mask in step.reads)
    _require(can_read, op, "read only what is `state.known`")
    listed = {var for var, _ in (*step.solves, *step.reads)}
    _require(listed.issuperset(op.ins), op, "list each operand in the step's `solves` or `reads`")
    if not any(mask.key for _, mask in (*step.spends, *step.solves)):
        spent, solved = (
            sum(mask.count(var.shape) for var, mask in own) for own in (step.spends, step.solves)
        )
        _require(spent == solved, op, f"solve for {spent} elements, as it spends, not {solved}")


def _checked(emit: Callable[[Run], None], op: Op, made: list[Var], duty: str) -> Any:
    """`emit`, which must give values to the variables `made`, and record a log-determinant."""

    def checked(run: Run) -> None:
        added = run.additions
        emit(run)
        for var in made:
            _require(var in run.pieces, op, duty)
            last = run.pieces[var][-1]
            shape = jnp.shape(last.array.value)
            fits = last.box is not None or shape == var.shape
            _require(fits, op, f"write a value of shape {var.shape}, not {shape}")
        if run.mode.log_det and any(map(is_float, op.outs)):
            _require(run.additions > added, op, "`run.add` its log-determinant, even if that is 0")

    return checked
