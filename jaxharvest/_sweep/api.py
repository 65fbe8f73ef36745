"""`sweep`: patches each slice of a site in turn."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, Unpack

import numpy as np

from .._base import (
    UsageError,
    checked_progress,
    checked_size,
    like,
    transformation,
)
from .._frameworks import Loan
from .._harvest import OptionsDict, parse
from .._interpreter import checked, stage
from .._runtime import blame
from .estimate import check_differentiable, estimate
from .experiment import INDEX, Experiment, MetricCall, tracing_metric
from .runs import Compiler, for_each_index

P = ParamSpec("P")


@transformation("jh.sweep(metric, name, axes=0)(x)")
def sweep(
    metric: Callable[P, Any],
    /,
    name: str,
    *,
    axes: int | Sequence[int],
    value: Any = 0.0,
    method: Literal["exact", "gradient"] = "exact",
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

    Args:
        metric: A function that can be traced, and returns any pytree of arrays.
        name: The path of one site.
        axes: Axes of the site's reaped shape. They lead each result, in this order.
        value: Each slice is replaced by the same slice of this, cast and broadcast as a plant is.
        method: `"gradient"` estimates the same array to first order, from one backward pass.
        batch_size: How many runs share one `vmap`. By default an exact sweep chooses.
        memory: How many bytes an exact sweep may use to save time. Half is for a batch of runs,
            and half for the values that all runs start from.
        progress: Whether to show a bar. By default only a long run does. Under `jit` none does.
        **options: Those of `reap`, but for `select` and `reduce`.

    Raises:
        HarvestError: If `name` does not match one site, `axes` or `value` does not fit it, or the
            gradient [cannot estimate](sweeps.md#what-a-gradient-cannot-estimate) the metric.
    """
    own = ("axes", "value", "method", "batch_size", "memory", "progress")
    parsed = parse(options, "sweep", own=own)
    numbers, progress = _axes(axes), checked_progress(progress)
    if not isinstance(name, str) or not name:
        raise UsageError(f"`sweep` takes the path of one site, but got {name!r:.60}.")
    if method not in ("exact", "gradient"):
        raise UsageError(f"`method` must be 'exact' or 'gradient', but got {method!r:.60}.")
    if parsed.select is not None or parsed.reduce is not None:
        raise UsageError(
            "`sweep` addresses the whole site, so it takes neither `select` nor `reduce`. "
            "Index its result, or sow the part that you want to sweep."
        )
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
                if method == "gradient":
                    check_differentiable(site)
                experiment = Experiment(call, site, numbers, value)
            experiment.find_rows(compiler)
            experiment.check_constants(jaxpr, compiler)
            request = experiment.request(size, budget)
            if method == "gradient":
                result = estimate(experiment, compiler, request, progress)
            else:
                program = stage(experiment.run_at, (), INDEX)
                result = for_each_index(compiler, program, request, progress)
            return checked(result, experiment.checks)

    return like(metric, wrapper)


def _axes(axes: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, axes if np.iterable(axes) else [axes]))
    except TypeError:
        raise UsageError(f"`axes` must be an int or several, but got {axes!r:.60}.") from None
