"""Finds where a gradient is blind to a patch, for the methods that estimate an effect.

An estimate may be inexact, but it must not say "no effect" because the gradient is blind. Where
that shows in the program, the sweep is refused. Where it depends on the data, the slice is NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from .. import _jax
from .._base import UsageError, caller
from .._harvest import where
from .._interpreter import Staged, gathered, is_inexact, stage
from .._runtime import Misfit, blame, sow_effect
from .crossings import crossings, first_jump
from .experiment import INDEX, Experiment, SweptSite
from .paths import SitePaths
from .runs import Compiler
from .schedule import Request

_ULPS = 16  # A smaller change of the metric is put down to rounding.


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


def check_function(experiment: Experiment) -> None:
    """Refuses a function that does not return the integers and masks of its site as they are."""
    if experiment.function is None:
        return
    jaxpr, consts = experiment.function.fn.program.jaxpr, experiment.function.fn.consts
    pairs = zip(jaxpr.invars[len(consts) :], jaxpr.outvars, strict=False)
    if any(new is not old and not is_inexact(old.aval) for old, new in pairs):
        raise Misfit(
            "it holds integers or masks, whose patch has no gradient, and the function in `value` "
            'computes new ones. Return them as they are, or use method="exact".'
        )


def check_continuous(experiment: Experiment) -> SitePaths:
    """Refuses a metric that a gradient misses, or that has a jump which some patch might cross."""
    paths = checked_paths(traced_in_shares(experiment))
    if paths.thresholds and (eqn := first_jump(experiment)):
        raise Misfit(
            f"it reaches a jump, at the `{eqn.primitive.name}` of "
            f"{_jax.user_line(eqn) or caller()}, and an estimate would miss the effect of crossing "
            'that. Use method="exact". To hold the choice still, put `lax.stop_gradient` on what '
            "it tests, as in `h * (lax.stop_gradient(h) > t)`."
        )
    return paths


def traced_in_shares(experiment: Experiment) -> Any:
    """The metric's jaxpr, whose last input is how much of the way each slice moves to its value."""
    shares, held = jax.core.ShapedArray(experiment.shape, np.float32), experiment.held()
    return stage(lambda shares: held.run(held.masks(shares)), (), shares).program.jaxpr


class Guards(NamedTuple):
    """The checks of an estimate that have to run.

    Attributes:
        any_size: Whether a score of any size may be masked, and not only a huge one.
        may_jump: Whether the metric compares or rounds what it computes from the site.
        has_sites: Whether the metric has sites or variables of an outer call.
    """

    experiment: Experiment
    any_size: bool
    may_jump: bool
    has_sites: bool

    @classmethod
    def of(cls, experiment: Experiment, jaxpr: Any) -> "Guards":
        """Takes the metric, traced in its shares. Refuses one that a gradient misses."""
        with blame(experiment.site.execution.sown):
            paths = checked_paths(jaxpr)
        return cls(
            experiment, paths.may_underflow, bool(paths.thresholds), sow_effect in jaxpr.effects
        )

    def apply(
        self,
        result: Any,
        suspects: Any,
        compiler: Compiler,
        request: Request,
        progress: bool | None,
    ) -> Any:
        """Puts NaN where the estimate is blind.

        `suspects` says, for each number of the metric and each slice, if it may unmask a score.
        """
        experiment = self.experiment

        def unmasked() -> Any:
            each = functools.partial(_unmasks, experiment, self.any_size)
            return lax.map(each, jnp.arange(len(suspects)))

        if self.any_size:
            result = _without(result, compiler.evaluate(unmasked), compiler)
        elif isinstance(suspects, jax.core.Tracer):
            # An outer harvest would take the runs of a check for executions of its sites.
            blind = suspects if self.has_sites else if_any(suspects, unmasked)
            result = _without(result, blind, compiler)
        elif jax.device_get(suspects).any():
            result = _without(result, compiler.evaluate(unmasked), compiler)
        crossed = crossings(experiment, compiler, request, progress) if self.may_jump else None
        return result if crossed is None else _without(result, crossed[None], compiler)


def _without(result: Any, blind: Any, compiler: Compiler) -> Any:
    """Puts NaN where `blind` is set. Its first axis is over the metric's numbers, or of size 1."""

    def marked() -> Any:
        leaves, tree = jax.tree.flatten(result)
        sizes = [math.prod(x.shape[blind.ndim - 1 :]) for x in leaves]
        masks = jnp.moveaxis(jnp.broadcast_to(blind, (sum(sizes), *blind.shape[1:])), 0, -1)
        pairs = zip(jnp.split(masks, np.cumsum(sizes)[:-1], -1), leaves, strict=False)
        return jax.tree.unflatten(
            tree, [jnp.where(m.reshape(x.shape), jnp.nan, x) for m, x in pairs]
        )

    return compiler.evaluate(marked)


def if_any(flags: Any, check: Callable[[], Any]) -> Any:
    """`check()` if any flag is set, else the flags. Under `vmap`, a `cond` would always run it."""
    run = held_still(check)
    return lax.while_loop(lambda c: c[0], lambda _: (False, run()), (flags.any(), flags))[1]


def held_still(f: Callable[..., Any], *avals: Any) -> Staged:
    """`f`, with no derivative in what it closes over, so that a `while_loop` may call it."""
    staged = stage(f, (), *avals)
    consts = [x if isinstance(x, jax.Ref) else lax.stop_gradient(x) for x in staged.consts]
    return Staged(consts, staged.program)


def raveled(out: Any) -> tuple[Any, Any]:
    return ravel_pytree(jax.tree.map(gathered, out))


def checked_paths(jaxpr: Any) -> SitePaths:
    for dtype in (v.aval.dtype for v in jaxpr.outvars):
        if not jnp.issubdtype(dtype, jnp.floating):
            raise UsageError(
                f"An estimate needs a metric that returns real floats, but this one returns "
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


def _unmasks(experiment: Experiment, any_size: bool, i: Any) -> Any:
    """For each slice, whether its elements with no slope change the metric's `i`th number.

    A masked score has no slope, and its patch may still matter. To find out, all such elements are
    patched in one run. Only if that has an effect is each slice tried alone. Unless a score of
    `any_size` may be masked, one that is not huge is on a kink, as a ReLU that is off is.
    """

    def number(masks: list[Any], probes: Any = ()) -> Any:
        return raveled(experiment.run(masks, probes))[0][i]

    shares = [jnp.zeros(shape, float) for shape in experiment.element_shapes()]
    metric, (effects, counts) = lax.stop_gradient(
        jax.value_and_grad(number, (0, 1))(shares, shares)
    )
    eps = min(float(jnp.finfo(dtype).eps) for dtype in (metric.dtype, np.float32))
    are_flat = [
        (count > 0) | (any_size & (abs(effect) <= eps**2 * abs(metric).astype(effect.dtype)))
        for effect, count in zip(effects, counts, strict=True)
    ]
    differ = functools.partial(_differ, tolerance=_ULPS * eps)
    nothing, everything, size = -2, -1, math.prod(experiment.shape)

    def patched(index: Any) -> Any:
        masks = experiment.masks((experiment.indices() == index) | (index == everything))
        return number(list(map(jnp.logical_and, masks, are_flat)))

    run = held_still(patched, INDEX)

    def goes_on(carry: Any) -> Any:
        index, results = carry
        return (index < 0) | ((index < size) & differ(results[everything], results[nothing]))

    # The run without a patch is a step too, so that all runs are compiled, and round, alike.
    end, results = lax.while_loop(
        goes_on,
        lambda carry: (carry[0] + 1, carry[1].at[carry[0]].set(run(carry[0]))),
        (np.int32(nothing), jnp.full(size - nothing, metric)),
    )
    return ((end > 0) & differ(results[:size], results[nothing])).reshape(experiment.shape)


def _differ(a: Any, b: Any, tolerance: float) -> Any:
    return ~jnp.isclose(a, b, tolerance, 0, equal_nan=True)


def changes_integers(experiment: Experiment) -> Any:
    """For each slice, whether its patch changes an integer or a mask, which has no slope."""
    reaped, is_buffer = experiment.reaped(), experiment.site.flat
    is_row = (reaped.steps[..., 0] >= 0) if is_buffer else np.True_
    leaves = jax.tree.leaves(reaped.values if is_buffer else reaped)

    def count(shares: Any) -> Any:
        each = zip(leaves, experiment.values, experiment.masks(shares), strict=True)
        return sum(
            jnp.where(gathered(where(is_row, x != value, np.False_)), mask, 0).sum()
            for x, value, mask in each
            if not is_inexact(x)
        )

    return jax.grad(count)(jnp.zeros(experiment.shape, float)) > 0
