"""Finds where a gradient is blind to a patch, for the methods that estimate an effect.

An estimate may be inexact, but it must not say "no effect" because the gradient is blind. Where
that shows in the program, the sweep is refused. Where it depends on the data, the slice is NaN.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from ... import _jax
from ..._base import UsageError, caller
from ..._harvest import where
from ..._interpreter import Staged, gathered, is_inexact, stage
from ..._inverse import epsilon
from ..._program import inner_jaxprs, variables
from ..._runtime import Misfit, blame, sow_effect, sow_p
from ..experiment import INDEX, Experiment, SweptSite
from ..runs import Compiler
from ..schedule import SweepRequest
from .crossings import crossings, first_jump, watching
from .paths import SitePaths
from .pooling import culprits, in_step
from .switches import Switching, idle, winners

_ULPS = 16  # A smaller change of the metric is put down to rounding.
_LEAP = 8  # An exponential's operand moves by more than this when it is unmasked.
_FAR = 1024  # A score that stays beyond this stays masked, however far it moves.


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
    if paths.may_jump and (eqn := first_jump(experiment)):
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
        switching: How the site reaches a switch, such as a router.
        may_jump: Whether the metric compares or rounds what it computes from the site.
        has_sites: Whether the metric has sites of an outer harvest.
    """

    experiment: Experiment
    any_size: bool
    switching: Switching
    may_jump: bool
    has_sites: bool

    @classmethod
    def of(cls, experiment: Experiment, jaxpr: Any) -> "Guards":
        """Takes the metric, traced in its shares. Refuses one that a gradient misses."""
        with blame(experiment.site.execution.sown):
            paths = checked_paths(jaxpr)
        return cls(
            experiment,
            bool(paths.exponentials),
            paths.switching,
            paths.may_jump,
            _has_sites(jaxpr),
        )

    def suspects(self, counts: Any, out: Any, effects: Any) -> Any:
        """For each number of the metric and each slice, whether the estimate may be blind."""
        if not self.switching:
            return counts > 0
        each = jax.vmap(
            functools.partial(idle, self.switching, self.experiment.site.execution.avals)
        )
        return (counts > 0) | each(raveled(out)[0], effects)

    def apply(
        self,
        result: Any,
        suspects: Any,
        compiler: Compiler,
        request: SweepRequest,
        progress: bool | None,
    ) -> Any:
        """Puts NaN where the estimate is blind."""
        experiment, checks = self.experiment, (self.any_size, self.switching)

        def unmasked() -> Any:
            each = functools.partial(
                unmasks, experiment, *checks, experiment.masks, experiment.shape
            )
            return lax.map(each, jnp.arange(len(suspects)))

        if self.has_sites:  # An outer harvest would take the runs of a check for executions.
            result = _without(result, suspects, compiler)
        elif isinstance(suspects, jax.core.Tracer):
            result = _without(result, if_any(suspects, unmasked), compiler)
        elif jax.device_get(suspects).any():
            result = _without(result, compiler.evaluate(unmasked), compiler)
        crossed = crossings(experiment, compiler, request, progress) if self.may_jump else None
        return result if crossed is None else _without(result, crossed[None], compiler)


def _has_sites(jaxpr: Any) -> bool:
    """Reads of variables have a sow's effect too, but any number of runs may repeat them."""
    return sow_effect in jaxpr.effects and any(
        eqn.primitive is sow_p or any(map(_has_sites, inner_jaxprs(eqn))) for eqn in jaxpr.eqns
    )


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
    varying = _jax.varying_axes([flags, *run.avals])
    start = [_jax.vary(x, varying) for x in (in_step(flags.any(), run), flags)]
    return lax.while_loop(lambda c: c[0], lambda c: [~c[0], _jax.vary(run(), varying)], start)[1]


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
    for axis in paths.collectives & _jax.named_axes(jaxpr):
        if not _is_shared(jaxpr, axis):
            raise Misfit(
                f"it reaches a collective over the axis {axis!r}, so a gradient would mix the "
                'effects on all lanes. Put the map inside the metric, or use method="exact".'
            )
    return paths


def _is_shared(jaxpr: Any, axis: Hashable) -> bool:
    """Whether the types show that all devices on this axis get the same results."""
    is_manual = axis in jax.sharding.get_abstract_mesh().manual_axes
    are_typed = is_manual and _jax.varying(_jax.type_inside(INDEX, over=[axis]))
    return bool(are_typed) and axis not in _jax.varying_axes(v.aval for v in jaxpr.outvars)


def unmasks(
    experiment: Experiment,
    any_size: bool,
    switching: Switching,
    masks_of: Callable[[Any], list[Any]],
    shape: tuple[int, ...],
    i: Any = 0,
) -> Any:
    """For each slice, whether its patch unmasks a score that changes the metric's `i`th number.

    A masked score has no slope, so each run here patches only the elements that have none. If that
    changes the metric, they were masked if one is huge, or if an exponential's operand leaps. Any
    others are on a kink, as a ReLU that is off is. `masks_of` is as `Experiment.masks`.

    A switch masks its losers too. So a slice whose estimate is no effect is patched whole, and it
    unmasks one if a switch then picks others.
    """

    def number(*masks: list[Any]) -> Any:
        return raveled(experiment.run(*masks))[0][i]

    def slices_with(counts: list[Any]) -> Any:
        def total(slices: Any) -> Any:
            return sum(gathered(x * n).sum() for x, n in zip(masks_of(slices), counts, strict=True))

        return jax.grad(total)(experiment.zeros(shape)).ravel() > 0

    zeros = [experiment.zeros(sizes) for sizes in experiment.element_shapes()]
    huge, faint = lax.stop_gradient(jax.grad(number, (1, 2))(zeros, zeros, zeros))
    flat = faint if any_size else huge
    has_huge, suspects = slices_with(huge), slices_with(flat)
    is_idle = jnp.zeros_like(suspects)
    if switching:
        estimate = jax.value_and_grad(lambda shares: number(masks_of(shares)))
        avals = experiment.site.execution.avals
        is_idle = idle(switching, avals, *estimate(experiment.zeros(shape))).ravel()
    elements = zip(flat, masks_of(is_idle.reshape(shape)), strict=True)
    tried = [(count > 0) | of_idle for count, of_idle in elements]

    def patched(picked: Any) -> list[Any]:
        return [number(list(map(operator.and_, masks_of(picked.reshape(shape)), tried)))]

    staged = held_still(patched, jax.typeof(has_huge))
    jaxpr = staged.program.jaxpr
    paths = SitePaths(jaxpr) if any_size or switching else None
    watched = dict.fromkeys(paths.exponentials if paths and any_size else (), _operands)
    count = len(watched)
    run = watching(jaxpr, watched | dict.fromkeys(paths.switches if paths else (), winners))

    def matters(picked: Any, before: Any, after: Any) -> Any:
        ([old], olds), ([new], news) = before, after
        eps = min(epsilon(old.dtype), epsilon(np.float32))
        signs = [(picked & has_huge).any()]
        signs += jax.tree.leaves(jax.tree.map(_leaps, olds[:count], news[:count]))
        for differs in jax.tree.leaves(jax.tree.map(jnp.not_equal, olds[count:], news[count:])):
            signs.append(gathered(differs).any() & (picked & is_idle).any())
        is_masked = functools.reduce(operator.or_, signs)
        return is_masked & ~jnp.isclose(new, old, _ULPS * eps, 0, equal_nan=True)

    trial = held_still(functools.partial(run, *staged.consts), jax.typeof(has_huge))
    return culprits(trial, matters, suspects | is_idle).reshape(shape)


def _operands(eqn: Any) -> list[Any]:
    return [v for v in variables(eqn.invars) if is_inexact(v.aval)]


def _leaps(old: Any, new: Any) -> Any:
    old, new = (jnp.clip(gathered(x).real.astype(np.float32), -_FAR, _FAR) for x in (old, new))
    return (abs(new - old) >= _LEAP).any()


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

    return jax.grad(count)(experiment.zeros(experiment.shape)) > 0
