"""`cut`: traces a call, splits it at one execution of a site, and runs the first half."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec

import jax

from .._base import UsageError, caller, check_options, like, transformation
from .._frameworks import folders, watched
from .._runtime import DEFAULT_TAG, check_name, checked_tag
from .locating import Request
from .plans import Plan
from .resume import Resume, pause
from .tracing import trace_call

P = ParamSpec("P")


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

    Raises:
        HarvestError: If there is no such execution, or it is somewhere that cannot be split: in a
            `shard_map`, in a function with a custom derivative, or under a derivative inside `f`.
    """
    check_options(options, ("step", "tag", "exclusive"), "cut")
    check_name(name, "The name to cut at")
    if exclusive not in (True, False):
        raise UsageError(f"`exclusive` must be True or False, but got {exclusive!r}.")
    request = Request(name, _checked_step(step), checked_tag(tag), bool(exclusive))
    return like(f, watched(lambda *args, **kwargs: _call(f, request, args, kwargs)))


def _call(f: Any, request: Request, args: Any, kwargs: Any) -> tuple[Any, Resume]:
    jaxpr, operands, results = trace_call(f, request, args, kwargs)
    return pause(Plan(jaxpr, request, caller(folders())), operands, results)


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
