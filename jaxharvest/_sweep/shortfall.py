"""Warns if the shares that the integrated method gives an execution do not sum to its effect."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .. import _jax
from .._base import caller, pytree
from .._interpreter import callback_effects, is_inexact
from .._inverse import epsilon
from .._program import equations_in
from .blindness.guards import raveled
from .experiment import Experiment, SweptSite

# A miss is let pass up to these parts of the effect, of the shares, which may cancel, and of the
# largest effect that any execution has.
_OF_EFFECT, _OF_SHARES, _OF_LARGEST = 0.05, 0.01, 0.001
# By how many units in the last place a metric may round. Sums of half precision are kept in full.
_ULPS, _HALF_ULPS = 64, 2
_NUDGES, _NOISES = 8, 4  # How many runs measure the noise, and how many times that is let pass.
_MORE_STEPS = 4  # The factor that is suggested.


class Balance(NamedTuple):
    """For each execution and each number of the metric, its shares' sum and the exact effect.

    Attributes:
        executions: The flat index of each execution on the append axes.
    """

    totals: Any
    effects: Any
    misses: Any
    executions: Any

    @classmethod
    def of(cls, totals: Any, ends: Any, size: Any, executions: Any, coarsest: Any) -> "Balance":
        """`ends` holds the metric without and with each patch. `size` is the shares' norm."""
        ends = ends.astype(totals.dtype)
        effects = ends[:, 1] - ends[:, 0]
        largest = abs(effects).max(0, keepdims=True, initial=0, where=jnp.isfinite(effects))
        allowed = _OF_EFFECT * abs(effects) + _OF_SHARES * size + _OF_LARGEST * largest
        allowed += _rounding(coarsest) * abs(ends).max(1)
        # An effect of exactly 0 may have been rounded away by any large value in the metric.
        misses = (abs(totals - effects) > allowed) & (effects != 0)
        ends_badly = jnp.isfinite(ends[:, 0] + totals) & ~jnp.isfinite(effects)
        return cls(totals, effects, misses | ends_badly, executions)


def coarsest_float(jaxpr: Any) -> Any:
    """Of the floats of 16 bits or more that a program computes, the one that rounds most."""
    avals = (var.aval for eqn in equations_in(jaxpr) for var in eqn.outvars)
    dtypes = {np.dtype(float), *(x.dtype for x in avals if hasattr(x, "dtype") and is_inexact(x))}
    return max((dtype for dtype in dtypes if dtype.itemsize > 1), key=_rounding)


def _rounding(dtype: Any) -> float:
    return (_HALF_ULPS if dtype.itemsize == 2 else _ULPS) * epsilon(dtype)


def beyond_noise(experiment: Experiment, balance: Balance, coarsest: Any) -> Any:
    """Whether each miss is larger than the metric's rounding, which is measured.

    A small metric may be the difference of large values. So the site is nudged in equal steps, too
    short for the metric to bend. Whatever is uneven in its steps is noise.
    """
    factors = jnp.asarray(1 - _rounding(coarsest) * np.arange(_NUDGES), float)
    metrics = lax.map(lambda factor: raveled(experiment.run_with(_Scale(factor)))[0], factors)
    noise = abs(jnp.diff(metrics.astype(balance.totals.dtype), 2, 0)).max(0, keepdims=True)
    return ~(abs(balance.totals - balance.effects) <= _NOISES * noise)


@pytree
class _Scale:
    """A fitted plant that multiplies the floats of a site."""

    factor: Any

    def reads(self, axis: int) -> bool:
        return False

    def __call__(self, leaves: list[Any], position: Any) -> list[Any]:
        return [x * self.factor.astype(x.dtype) if is_inexact(x) else x for x in leaves]


def warn_of_miss(site: SweptSite, balance: Balance, steps: int) -> None:
    """Warns now, or else when the program runs."""
    _warn_p.bind(
        *lax.stop_gradient(balance),
        about=_About(str(site.execution), site.layout.append, steps, caller()),
    )


class _About(NamedTuple):
    site: str
    append: Any
    steps: int
    line: str


def _warn(*arrays: Any, about: _About) -> list[Any]:
    """Takes a `Balance`, with an axis in front for each `vmap` around the sweep."""
    totals, effects, misses, executions = jax.device_get(arrays)
    if not misses.any():
        return []
    gaps = np.where(misses, abs(totals - effects), -1)
    worst = np.unravel_index(gaps.argmax(), gaps.shape)
    step = list(map(int, np.unravel_index(executions[worst[:-1]], about.append)))
    which = f"execution {step[0] if len(step) == 1 else tuple(step)}" if step else "its execution"
    what = f"number {worst[-1]} of the metric" if gaps.shape[-1] > 1 else "the metric"
    others = f" Those of {n} more miss too." if (n := misses[worst[:-2]].any(1).sum() - 1) else ""
    file, _, line = about.line.rpartition(":")
    warnings.warn_explicit(
        f"{about.site}: with `steps={about.steps}`, the shares of {which} sum to "
        f"{totals[worst]:.4g}, but replacing it changes {what} by {effects[worst]:.4g}, so they "
        f"miss by {gaps[worst]:.3g}.{others} Try more steps, such as "
        f"`steps={_MORE_STEPS * about.steps}`. If that does not help, the metric jumps on the way "
        'or has a `stop_gradient`, so use method="exact".',
        UserWarning,
        file,
        int(line) if file else 0,
    )
    return []


def _lowering(ctx: Any, *args: Any, about: _About) -> Any:
    def call_back(*arrays: Any) -> list[Any]:
        warn = functools.partial(jax.debug.callback, functools.partial(_warn, about=about), *arrays)
        lax.cond(Balance(*arrays).misses.any(), warn, lambda: None)
        return []

    if _jax.is_exporting(ctx):  # An exported program cannot call Python.
        return []
    return mlir.lower_fun(call_back)(ctx, *args)


def _batched(args: Any, axes: Any, about: _About) -> Any:
    """Keeps one test for all lanes. A batched `cond` would call back for each."""
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    stacked = jax.vmap(lambda *xs: xs, tuple(axes), axis_size=size)(*args)
    return _warn_p.bind(*stacked, about=about), []


_warn_p = Primitive("warn_of_miss")
_warn_p.multiple_results = True
_warn_p.def_impl(_warn)
_warn_p.def_effectful_abstract_eval(lambda *avals, about: ([], callback_effects()))
mlir.register_lowering(_warn_p, _lowering)
batching.primitive_batchers[_warn_p] = _batched
