"""Runs the first half of a program, and wraps the second as a function of the site's value."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import valid_jaxtype

from .._base import UnsupportedError, caller, pytree
from .._harvest import as_leaves, broadcasts
from .._interpreter import (
    Check,
    checked,
    explicit_mesh,
    is_concrete,
    is_inexact,
    lacks_nan,
    nan_unless,
    on_mesh,
    require,
    widened,
)
from .._program import replicated
from .._runtime import Misfit, Sown, blame, conform, describe
from .plans import Compiled, CutPlan
from .results import Results
from .tracing import held


@pytree
class Resume:
    """The rest of a function that was cut. Call it with a value for the site.

    Attributes:
        arrays: What the rest needs: constants, what the first half computed, and arguments.
        reached: Whether the program got as far as the site, or None if it is sure to.
        placed: A scalar on the site's mesh, if that is explicit. A type names no devices.
        given: The leaves of the value that `cut` returned, if the rest reads only its first lane.
    """

    arrays: list[Any]
    reached: Any
    placed: Any
    given: list[Any] | None
    plan: CutPlan = jax.tree.static()
    results: Results = jax.tree.static()

    def __call__(self, value: Any) -> Any:
        compiled = self.plan.compiled()
        checks = _reach_checks(compiled, self.plan, self.reached)
        count = len(compiled.consts)
        with widened(compiled.is_wide):
            with blame(compiled.site.sown), _on_mesh_of(jax.tree.leaves(self.placed)):
                _check_arrays(compiled, self.arrays)
                leaves = _fitted(compiled, value, self.given, checks)
            has_mesh = not jax.sharding.get_abstract_mesh().empty
            if self.placed is not None and not (has_mesh or is_concrete()):
                # A `jit` drops an unused argument, and would then not know the devices.
                with _on_mesh_of([self.placed]):
                    leaves = [lax.select(self.placed, x, x) for x in leaves]
            outs = compiled.after(*self.arrays[:count], *leaves, *self.arrays[count:])
            return self.results.rebuild(checked(outs, checks, inputs=leaves))

    def __repr__(self) -> str:
        arrays = describe(jax.tree.structure(self.arrays), self.arrays)
        return f"Resume({self.plan!r}, {arrays})"


def _refuse_export(_: Any) -> Any:
    raise UnsupportedError(
        "An exported function cannot be serialized with a `resume` among its arguments or results, "
        "since the structure of `resume` holds a traced program. Export `jax.jit(resume)`, or pass "
        "`jax.tree.leaves(resume)` and rebuild it inside with `jax.tree.unflatten`. "
        f"(Called at {caller()}.)"
    )


jax.export.register_pytree_node_serialization(
    Resume,
    serialized_name="jaxharvest.Resume",
    serialize_auxdata=_refuse_export,
    deserialize_auxdata=_refuse_export,
)


def _on_mesh_of(arrays: Sequence[Any]) -> Any:
    return on_mesh(explicit_mesh(map(jax.typeof, arrays), (), arrays))


def pause(plan: CutPlan, operands: Sequence[Any], results: Results) -> tuple[Any, Resume]:
    """Runs the first half."""
    compiled = plan.compiled()
    halves = compiled.halves
    with widened(compiled.is_wide):
        outs = compiled.before(*operands)
        leaves, (reached, *residuals) = outs[: halves.values], outs[halves.values :]
        reached = None if halves.is_sure else reached
        tree = compiled.site.sown.without_flag().tree
        leaves = leaves[: tree.num_leaves]
        checks = _reach_checks(compiled, plan, reached)
        leaves = checked(leaves, checks, inputs=operands)
        if reached is not None and reached.ndim:  # The rest ignores lanes that did not get here.
            if lacks_nan(leaves):
                require(Check(reached, f"{checks[0].message} It has no NaN for some lanes only."))
            leaves = nan_unless(reached, leaves)
        arrays = [*map(held, compiled.consts), *residuals, *(operands[i] for i in halves.inputs)]
    value = jax.tree.unflatten(tree, leaves)
    placed = None
    if any(jax.typeof(x).sharding.mesh.explicit_axes for x in leaves):
        with _on_mesh_of(leaves):
            placed = replicated(jnp.zeros((), bool))
    given = list(leaves) if any(halves.shared) else None
    return value, Resume(arrays, reached, placed, given, plan, results)


def _reach_checks(compiled: Compiled, plan: CutPlan, reached: Any) -> list[Check]:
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
    halves = compiled.halves
    avals = [*map(jax.typeof, compiled.consts), *halves.after.in_avals[halves.values :]]
    for array, aval in zip(arrays, avals, strict=True):
        x = jax.typeof(array) if valid_jaxtype(array) else None
        if x is not None and (x.shape, x.dtype) == (aval.shape, aval.dtype):
            continue
        cure = (
            "The rest was traced for that type, so its leaves must keep it. Cast or reshape the "
            "arguments of the function instead, and cut again."
        )
        if x is not None and x.dtype == aval.dtype and len(x.shape) > len(aval.shape):
            cure = (
                "One that came out of a `vmap` has to go through one: "
                "`jax.vmap(lambda r, v: r(v))`."
            )
        got = f"{array!r:.60}" if x is None else x.str_short()
        raise Misfit(f"its `resume` holds {got} in the place of {aval.str_short()}. {cure}")


def _fitted(compiled: Compiled, value: Any, given: Any, checks: list[Check]) -> list[Any]:
    """Casts and broadcasts a value as a plant is, and adds what must hold of it to `checks`."""
    sown, halves = compiled.site.sown.without_flag(), compiled.halves
    avals = halves.after.in_avals[: sown.tree.num_leaves]
    flags = halves.after.in_avals[len(avals) : halves.values]

    def demand(ok: Any, problem: str) -> None:
        checks.append(Check(ok, f"{sown}: {problem}"))

    leaves = as_leaves(value, sown.tree, avals, "the value given to `resume`", demand)
    # The lanes of the value from `cut` are copies of one array, so only their sum reaches it.
    is_given = given is not None and [*map(id, jax.tree.leaves(value))] == [*map(id, given)]
    for i, (x, aval) in enumerate(zip(leaves, avals, strict=True)):
        if not broadcasts(x.shape, aval.shape):
            raise Misfit(
                f"the value given to `resume` has shape {list(x.shape)}, but must broadcast to one "
                f"execution's shape {list(aval.shape)}. To resume from several, use `jax.vmap`."
            )
        leaves[i] = conform(x, aval)
        sizes = (1,) * (aval.ndim - x.ndim) + x.shape
        axes = [axis for axis, shared in enumerate(halves.shared) if shared and sizes[axis] != 1]
        for axis in axes:
            demand(_is_constant(leaves[i], axis), _DIFFERS_BY_LANE)
        if axes and is_inexact(x) and not is_given:
            leaves[i] = _no_derivative(sown, leaves[i])
    return [*leaves, *(conform(jnp.array(True), flag) for flag in flags)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _no_derivative(sown: Sown, x: Any) -> Any:
    """The rest reads the first lane, which would be credited with the derivative of them all."""
    return x


@_no_derivative.defjvp
def _refuse_derivative(sown: Sown, *_: Any) -> Any:
    raise UnsupportedError(
        f"{sown} is the same on every lane of a `vmap`, and what follows needs it to be, so "
        "`resume` has no derivative for each lane. Give it one value for all, as in "
        f"`resume(value[0])`, or put the cut inside the map. (Called at {caller()}.)"
    )


_DIFFERS_BY_LANE = (
    "it is the same on every lane of a `vmap`, so the value given to `resume` must be too. Put the "
    "cut inside the map."
)


def _is_constant(x: Any, axis: int) -> Any:
    first = lax.slice_in_dim(x, 0, 1, axis=axis)
    return ((x == first) | ((x != x) & (first != first))).all()
