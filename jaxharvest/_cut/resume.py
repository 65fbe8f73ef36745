"""Runs the first half of a program, and wraps the second as a function of the site's value."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._base import pytree
from .._harvest import as_leaves, broadcasts
from .._interpreter import Check, checked, has_nan, nan_unless, require, widened
from .._runtime import Misfit, blame, conform, describe
from .plans import Compiled, Plan
from .tracing import Results, held


@pytree
class Resume:
    """The rest of a function that was cut. Call it with a value for the site.

    Attributes:
        arrays: What the rest needs: constants, what the first half computed, and arguments.
        reached: Whether the program got as far as the site, or None if it is sure to.
    """

    arrays: list[Any]
    reached: Any
    plan: Plan = jax.tree.static()
    results: Results = jax.tree.static()

    def __call__(self, value: Any) -> Any:
        compiled = self.plan.compiled()
        checks = _reach_checks(compiled, self.plan, self.reached)
        count = len(compiled.consts)
        with widened(compiled.is_wide):
            with blame(compiled.site.sown):
                _check_arrays(compiled, self.arrays[count:])
                leaves = _fitted(compiled, value, checks)
            outs = compiled.after(*self.arrays[:count], *leaves, *self.arrays[count:])
            return self.results.rebuild(checked(outs, checks))

    def __repr__(self) -> str:
        arrays = describe(jax.tree.structure(self.arrays), self.arrays)
        return f"Resume({self.plan!r}, {arrays})"


def pause(plan: Plan, operands: Sequence[Any], results: Results) -> tuple[Any, Resume]:
    """Runs the first half."""
    compiled = plan.compiled()
    halves = compiled.halves
    with widened(compiled.is_wide):
        outs = compiled.before(*operands)
        leaves, (reached, *residuals) = outs[: halves.values], outs[halves.values :]
        reached = None if halves.is_sure else reached
        leaves = checked(leaves, checks := _reach_checks(compiled, plan, reached))
        if (
            reached is not None and reached.ndim
        ):  # The rest ignores the lanes that did not get here.
            if has_nan(leaves):
                leaves = nan_unless(reached, leaves)
            else:
                require(Check(reached, f"{checks[0].message} It has no NaN for some lanes only."))
        arrays = [*map(held, compiled.consts), *residuals, *(operands[i] for i in halves.inputs)]
    value = jax.tree.unflatten(compiled.site.sown.tree, leaves)
    return value, Resume(arrays, reached, plan, results)


def _reach_checks(compiled: Compiled, plan: Plan, reached: Any) -> list[Check]:
    if reached is None:
        return []
    step = plan.request.step
    where = f"step={step[0] if len(step) == 1 else step}" if step else "it"
    message = (
        f"{compiled.site.sown}: the program never reached {where}, since a `while_loop` ended "
        "sooner or a `cond` took another branch. Cut at an execution that runs."
    )
    return [Check(jnp.any(reached), message)]


def _check_arrays(compiled: Compiled, arrays: Sequence[Any]) -> None:
    avals = compiled.halves.after.in_avals[compiled.halves.values :]
    for x, aval in zip(map(jax.typeof, arrays), avals, strict=True):
        if (x.shape, x.dtype) != (aval.shape, aval.dtype):
            raise Misfit(
                f"its `resume` holds {x.str_short()} in the place of {aval.str_short()}. One that "
                "came out of a `vmap` has to go through one: `jax.vmap(lambda r, v: r(v))`."
            )


def _fitted(compiled: Compiled, value: Any, checks: list[Check]) -> list[Any]:
    """Casts and broadcasts a value as a plant is, and adds what must hold of it to `checks`."""
    sown, halves = compiled.site.sown, compiled.halves
    avals = halves.after.in_avals[: halves.values]

    def demand(ok: Any, problem: str) -> None:
        checks.append(Check(ok, f"{sown}: {problem}"))

    leaves = as_leaves(value, sown.tree, avals, "the value given to `resume`", demand)
    for i, (x, aval) in enumerate(zip(leaves, avals, strict=True)):
        if not broadcasts(x.shape, aval.shape):
            raise Misfit(
                f"the value given to `resume` has shape {list(x.shape)}, but must broadcast to one "
                f"execution's shape {list(aval.shape)}. To resume from several, use `jax.vmap`."
            )
        leaves[i] = conform(x, aval)
        for axis, is_shared in enumerate(halves.shared):
            own = axis - (aval.ndim - x.ndim)
            if is_shared and own >= 0 and x.shape[own] != 1:
                demand(_is_constant(leaves[i], axis), _DIFFERS_BY_LANE)
    return leaves


_DIFFERS_BY_LANE = (
    "it is the same on every lane of a `vmap`, so the value given to `resume` must be too. Put the "
    "cut inside the map."
)


def _is_constant(x: Any, axis: int) -> Any:
    first = lax.slice_in_dim(x, 0, 1, axis=axis)
    return ((x == first) | ((x != x) & (first != first))).all()
