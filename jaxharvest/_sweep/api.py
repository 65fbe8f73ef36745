"""`sweep`: patches each slice of a site in turn."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from .._base import (
    MissingSiteError,
    UsageError,
    caller,
    checked_progress,
    checked_size,
    like,
    transformation,
)
from .._frameworks import Loan
from .._harvest import Index, OptionsDict, parse
from .._interpreter import stage
from .._runtime import Name, Table, blame
from .blindness.guards import check_differentiable, check_function
from .estimate import estimate
from .experiment import INDEX, Experiment, MetricCall, tracing_metric
from .integral import integrate
from .runs import Compiler, for_each_index
from .schedule import SweepRequest

P = ParamSpec("P")


@transformation("jh.sweep(metric, name, axes=0)(x)")
def sweep(
    metric: Callable[P, Any],
    /,
    name: str,
    *,
    axes: int | Sequence[int],
    value: Any = 0.0,
    method: Literal["exact", "gradient", "integrated"] = "exact",
    change: bool = False,
    steps: int = 16,
    batch_size: int | None = None,
    memory: float = 2**29,
    progress: bool | None = None,
    **options: Unpack[OptionsDict],
) -> Callable[P, Any]:
    """Turns `metric` into a function that gives its result with each slice of a site replaced.

    >>> def metric(x):
    ...     return jh.sow(x, "h").sum() ** 2
    >>> x = jnp.array([[1.0, 2.0], [0.0, 1.0]])
    >>> print(jh.sweep(metric, "h", axes=0)(x))  # Zero each row in turn.
    [1. 9.]
    >>> print(jh.sweep(metric, "h", axes=0, method="gradient")(x))
    [-8.  8.]
    >>> print(jh.sweep(metric, "h", axes=0, select=jh.at[0], change=True)(x))  # The first row.
    [ -7. -12.]

    Args:
        metric: A function that can be traced, and returns any pytree of arrays.
        name: The path of one site.
        axes: Axes of the site's reaped shape, after any `select`. They lead each result, in this
            order.
        value: Each slice is replaced by the same slice of this, cast and broadcast to the whole
            site as a plant is. A function computes it from each execution's value.
        method: `"gradient"` estimates the same array to first order, from one backward pass.
            `"integrated"` shares out the effect of each execution by integrated gradients, and
            warns if the shares miss that effect.
        change: Whether to return the change in the metric, and not the metric.
        steps: At how many points `"integrated"` takes a gradient. Other methods ignore it.
        batch_size: How many runs share one `vmap`. By default it is chosen from `memory`.
        memory: How many bytes a sweep may use to save time. Half is for a batch of runs,
            and half for the values that all runs start from.
        progress: Whether to show a bar. By default only a long run does. Under `jit` none does.
        **options: Those of `reap`, but for `reduce`. With `select=jh.at[index]`, only
            `reaps[name][index]` is swept.

    Raises:
        HarvestError: If `name` does not match one site, another argument does not fit it,
            or the gradient [cannot estimate](sweeps.md#what-a-gradient-cannot-estimate) the metric.
    """
    own = ("axes", "value", "method", "change", "steps", "batch_size", "memory", "progress")
    parsed = parse(options, "sweep", own=own)
    numbers, progress = _axes(axes), checked_progress(progress)
    if not isinstance(name, str) or not name:
        raise UsageError(f"`sweep` takes the path of one site, but got {name!r:.60}.")
    if method not in ("exact", "gradient", "integrated"):
        raise UsageError(
            f"`method` must be 'exact', 'gradient' or 'integrated', but got {method!r:.60}."
        )
    if not isinstance(change, bool | np.bool_):
        raise UsageError(f"`change` must be True or False, but got {change!r:.60}.")
    if parsed.reduce is not None:
        raise UsageError(
            "`sweep` returns its metric and no reaps, so it takes no `reduce`. To patch a site in "
            "other coordinates, tap a `jh.view` of it."
        )
    select, parsed = parsed.select, dataclasses.replace(parsed, select=None)
    points = checked_size(steps, "`steps`")
    size = None if batch_size is None else checked_size(batch_size, "`batch_size`")
    is_whole = isinstance(memory, float) and memory.is_integer()  # As in `memory=2e9`.
    budget = checked_size(int(memory) if is_whole else memory, "`memory`, in bytes,")

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        compiler = Compiler.of(metric)
        call = MetricCall(
            Loan(metric, args, kwargs), functools.partial(metric, *args, **kwargs), parsed
        )
        with tracing_metric("sweep"):
            site, jaxpr = call.find(name)
            with blame(site.execution.sown):
                if method != "exact":
                    check_differentiable(site)
                index = _index_for(site.execution.sown.name, select)
                experiment = Experiment(call, site, numbers, value, index, takes_function=True)
                if method != "exact":
                    check_function(experiment)
            experiment.find_rows(compiler, always=method == "integrated")
            experiment.check_constants(jaxpr, compiler)
            request = experiment.request(size, budget)
            if method == "integrated":
                result = integrate(experiment, compiler, request, progress, bool(change), points)
            elif method == "gradient":
                result = estimate(experiment, compiler, request, progress, bool(change))
            else:
                result = _exact(experiment, compiler, request, progress, bool(change))
            return experiment.checked(result, jaxpr)

    return like(metric, wrapper)


def _exact(
    experiment: Experiment,
    compiler: Compiler,
    request: SweepRequest,
    progress: bool | None,
    change: bool,
) -> Any:
    def run(index: Any) -> Any:
        out = experiment.run_at(index)
        return jax.tree.map(_signed, out) if change else out

    program = stage(run, (), INDEX)
    return for_each_index(compiler, program, request._replace(change=change), progress)


def _signed(x: Any) -> Any:
    """A result of the metric, in a dtype that can hold a change of it."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, np.inexact):
        return x
    if x.dtype != bool and not jnp.issubdtype(x.dtype, np.integer):
        raise UsageError(f"`change=True` needs a metric of numbers, but it returns {x.dtype}.")
    return x.astype(np.int32 if x.dtype.itemsize < 4 or x.dtype == np.int32 else int)


def _index_for(name: Name, select: Table | Index | None) -> Index | None:
    if not isinstance(select, Table):
        return select
    if len(found := select.find(name)) != 1:
        raise MissingSiteError(
            f"The `select` of a sweep must have one entry for {name.path!r}, but has {len(found)}. "
            f"Write `select=jh.at[index]`. (Called at {caller()}.)"
        )
    return found[0].value


def _axes(axes: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, axes if np.iterable(axes) else [axes]))
    except TypeError:
        raise UsageError(f"`axes` must be an int or several, but got {axes!r:.60}.") from None
