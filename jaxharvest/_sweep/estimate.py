"""The gradient method: every slice's effect to first order, from one backward pass.

An estimate may be inexact, but it must not say "no effect" because the gradient is blind. Where
that shows in the program, the sweep is refused. Where it depends on the data, the slice is NaN.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from .. import _jax
from .._base import UsageError, caller
from .._harvest import where
from .._interpreter import gathered, is_inexact, reshard, spec_of, stage
from .._runtime import Misfit, blame
from .experiment import Experiment, SweptSite
from .paths import SitePaths

_ULPS = 16  # A smaller change of the metric is put down to rounding.
_MASKED = 2.0**13  # The size from which a score counts as masked. The smallest mask in use is -1e4.


def check_differentiable(site: SweptSite) -> None:
    if site.execution.sown.no_gradient:
        raise Misfit(site.execution.sown.no_gradient)
    has_floats = list(map(is_inexact, site.execution.avals))
    if site.unbounded:
        raise Misfit(
            "it is in a `while_loop`, through which JAX takes no gradient in reverse. "
            'Use a `scan`, or method="exact".'
        )
    if not any(has_floats):
        raise Misfit('it holds no floats, and so has no gradient. Use method="exact".')
    if site.differentiated:
        raise Misfit(
            "the metric takes a derivative through it. A patch stops that derivative, as any "
            'planted value does, and no slope foretells that. Use method="exact".'
        )
    if site.repeats and site.execution.sown.mode != "append" and not all(has_floats):
        raise Misfit(
            "it is clobbered, and holds integers or masks, whose patch has no gradient. Sow the "
            'floats apart, or use method="exact".'
        )


def estimate(experiment: Experiment, batch_size: int | None) -> Any:
    """The metric plus each slice's first-order effect, laid out as the exact sweep is."""
    shares = jnp.zeros(experiment.shape, float)
    program = stage(lambda s: experiment.run(experiment.masks(s)), (), jax.typeof(shares))
    with blame(experiment.site.execution.sown):
        paths = _checked_paths(program.program.jaxpr)
    suspects = _suspects(experiment, paths)
    out, pullback = jax.vjp(program, shares)
    flat, unravel = _raveled(out)

    def effects(i: Any) -> Any:
        picked = unravel((jnp.arange(flat.size) == i).astype(flat.dtype))
        (each,) = pullback(jax.tree.map(lambda ct, x: reshard(ct, spec_of(x), x), picked, out))
        return jnp.where(_unmasks(experiment, suspects, i), jnp.nan, each) if suspects else each

    def laid_out(rows: Any, x: Any) -> Any:
        spec = (*[None] * shares.ndim, *spec_of(x))
        return reshard(rows.reshape(shares.shape + x.shape), spec, x)

    if flat.size == 1:
        slopes = effects(0)[None]
    else:  # A backward pass for each number. Under `vmap`, `_unmasks` could skip no run.
        size = None if suspects else batch_size
        slopes = lax.map(effects, jnp.arange(flat.size), batch_size=size)
    rows = slopes.reshape(flat.size, shares.size).T + flat[None].astype(slopes.dtype)
    if not all(map(is_inexact, experiment.site.execution.avals)):
        rows = jnp.where(_changes_integers(experiment).reshape(-1, 1), jnp.nan, rows)
    return jax.tree.map(laid_out, jax.vmap(unravel)(rows.astype(flat.dtype)), out)


def _raveled(out: Any) -> tuple[Any, Any]:
    return ravel_pytree(jax.tree.map(gathered, out))


def _checked_paths(jaxpr: Any) -> SitePaths:
    for dtype in (v.aval.dtype for v in jaxpr.outvars):
        if not jnp.issubdtype(dtype, jnp.floating):
            raise UsageError(
                f'method="gradient" needs a metric that returns real floats, but it returns '
                f'{dtype}. Use a smooth metric, or method="exact".'
            )
    paths = SitePaths(jaxpr)
    if paths.has_no_slope:
        raise Misfit(
            "the metric depends on it only through steps without a gradient, such as `argmax`, a "
            "comparison or `stop_gradient`, so the estimate would show no effect. Use a smooth "
            'metric, or method="exact".'
        )
    if paths.jump:
        raise Misfit(
            f"the metric depends on it partly through `{paths.jump.primitive.name}` (at "
            f"{_jax.user_line(paths.jump) or caller()}), which has no gradient, so the estimate "
            'would miss that effect. Use a smooth metric, or method="exact". To hold that step '
            "still, put `lax.stop_gradient` on its operand."
        )
    return paths


def _suspects(experiment: Experiment, paths: SitePaths) -> list[Any]:
    """For each leaf, the elements that may be masked scores. It is empty if none can be.

    Any score may underflow in a softmax. But one that merely loses a `max` is on a kink.
    """
    site = experiment.site
    if not (paths.may_underflow or paths.selects):
        return []
    shares_masks = site.flat or (site.repeats and site.execution.sown.mode != "append")
    if paths.may_underflow or shares_masks:  # Then one execution's sizes do not tell of another's.
        return [np.True_] * len(experiment.values)
    leaves = jax.tree.leaves(lax.stop_gradient(experiment.reaped()))
    return [abs(x) >= _MASKED if is_inexact(x) else np.False_ for x in leaves]


def _unmasks(experiment: Experiment, suspects: list[Any], i: Any) -> Any:
    """For each slice, whether its `suspects` with no slope change the metric's `i`th number.

    A masked score has no slope, and its patch may still matter. To find out, all such elements are
    patched in one run. Only if that has an effect is each slice tried alone.
    """

    def number(masks: list[Any]) -> Any:
        return _raveled(experiment.run(masks))[0][i]

    shares = [jnp.zeros(shape, float) for shape in experiment.element_shapes()]
    metric, effects = lax.stop_gradient(jax.value_and_grad(number)(shares))
    eps = min(float(jnp.finfo(dtype).eps) for dtype in (metric.dtype, np.float32))
    are_flat = [abs(x) <= eps**2 * abs(metric).astype(x.dtype) for x in effects]
    are_flat = list(map(jnp.logical_and, are_flat, suspects))
    differ = functools.partial(_differ, tolerance=_ULPS * eps)
    nothing, everything = -2, -1

    def patched(index: Any) -> Any:
        masks = experiment.masks((experiment.indices() == index) | (index == everything))
        return lax.stop_gradient(number(list(map(jnp.logical_and, masks, are_flat))))

    def step(carry: Any, index: Any) -> Any:
        before, together = carry
        now = lax.cond((index < 0) | differ(together, before), patched, lambda _: before, index)
        carry = jnp.where(index == nothing, now, before), jnp.where(index < 0, now, together)
        return carry, differ(now, before)

    # The run without a patch is a step too, so that all runs are compiled, and round, alike.
    indices = jnp.arange(nothing, math.prod(experiment.shape), dtype=np.int32)
    return lax.scan(step, (metric, metric), indices)[1][-nothing:].reshape(experiment.shape)


def _differ(a: Any, b: Any, tolerance: float) -> Any:
    return ~jnp.isclose(a, b, tolerance, 0, equal_nan=True)


def _changes_integers(experiment: Experiment) -> Any:
    """For each slice, whether its patch changes an integer or a mask, which has no slope."""
    reaped, is_buffer = experiment.reaped(), experiment.site.flat
    is_row = (reaped.steps[..., 0] >= 0) if is_buffer else np.True_
    leaves = jax.tree.leaves(reaped.values if is_buffer else reaped)
    changes = np.zeros(experiment.shape, bool)
    for x, value, axes in zip(leaves, experiment.values, experiment.axes, strict=True):
        if not is_inexact(x):
            differs = jnp.moveaxis(where(is_row, x != value, np.False_), axes, range(len(axes)))
            changes = changes | differs.any(tuple(range(len(axes), x.ndim)))
    return changes
