"""`cut`: traces a call, splits it at one execution of a site, and runs the first half."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec

import jax

from .._base import UsageError, caller, like, transformation
from .._frameworks import folders, watched
from .._harvest import Options, parse
from .._runtime import DEFAULT_TAG, check_name
from .lanes import Call, by_lane
from .locating import CutRequest, filtered
from .plans import CutPlan
from .resume import Resume, pause
from .tracing import trace_call

P = ParamSpec("P")

# The options of a harvest that mean nothing here, and why.
_REFUSED = {
    "select": "`resume` needs the whole value. Choose the execution with `step`, and index that",
    "reduce": "`resume` needs the whole value. Apply the function to the value that you get",
    "capacity": "it returns one execution, and stacks none. Give it to a harvest of `resume`",
}


@transformation("jh.cut(f, name)(x)")
def cut(
    f: Callable[P, Any],
    /,
    name: str,
    *,
    step: int | Sequence[int] = (),
    tag: Hashable = DEFAULT_TAG,
    exclusive: bool = False,
    **options: Any,
) -> Callable[P, tuple[Any, Resume]]:
    """Turns `f` into a function that stops at one execution of a site: `(value, resume)`.

    `value` is what the site holds there, with any `vmap` axes in front. `resume(v)` runs the rest
    of `f` with `v` in its place, as a plant would, and may be called any number of times. It is a
    pytree of the arrays that the rest needs, so it passes through `jit`, `vmap` and `grad`.

    >>> def f(x):
    ...     return jax.lax.fori_loop(0, 3, lambda _, h: jh.sow(2 * h, "h", mode="append"), x)
    >>> value, resume = jh.cut(f, "h", step=1)(jnp.array(1))
    >>> int(value), int(resume(value)), int(resume(50))
    (4, 8, 100)

    Args:
        f: A function that can be traced. The result takes the same arguments.
        name: The site's path, or a pattern that matches only that site.
        step: The execution's index on the append axes: an integer, or a tuple for nested loops.
            Negative ones count from the end. A clobbered site is cut at its last execution.
        tag: The site's tag.
        exclusive: Whether to hide the sites of other tags from harvests of either half.
        **options: `allowlist` and `blocklist` narrow the sites that `name` may match. With
            `missing="ignore"`, their patterns and those of a `tap` may match nothing.

    Raises:
        HarvestError: If there is no such execution, or it is somewhere that cannot be split: in a
            `shard_map`, in a function with a custom derivative, or under a derivative inside `f`.
    """
    for option, reason in _REFUSED.items():
        if options.get(option) is not None:
            raise UsageError(f"`cut` takes no `{option}`: {reason}.")
    parsed = parse(dict(options, tag=tag, exclusive=exclusive), "cut", ["step"])
    check_name(name, "The name to cut at")
    request = CutRequest(name, _checked_step(step), parsed.tag, parsed.exclusive)
    return like(f, watched(lambda *args, **kwargs: _call(f, request, parsed, args, kwargs)))


def _call(
    f: Any, request: CutRequest, options: Options, args: Any, kwargs: Any
) -> tuple[Any, Resume]:
    def trace() -> Call:
        jaxpr, operands, results = trace_call(f, request, args, kwargs)
        return (
            CutPlan(jaxpr, filtered(jaxpr, request, options), caller(folders())),
            operands,
            results,
        )

    return pause(*by_lane(trace))


def _checked_step(step: Any) -> tuple[int, ...]:
    items = step if isinstance(step, tuple | list) or getattr(step, "ndim", 0) == 1 else [step]
    if any(isinstance(item, jax.core.Tracer) for item in items):
        raise UsageError(
            "`step` is traced, but it decides what each half of the program is. Pass a Python "
            "integer, or plant `jh.at[step].set(value)`, whose index may be traced."
        )
    with contextlib.suppress(TypeError):
        if not any(isinstance(item, bool) for item in items):
            return tuple(map(operator.index, items))
    raise UsageError(f"`step` must be an integer or a tuple of them, but got {step!r:.60}.")
