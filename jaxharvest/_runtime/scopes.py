"""`nest`, which puts the sites and variables of a function under a scope."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from .._base import check_not_lazy, transformation
from .._interpreter import Context, Frame, Outermost, interpret, unprepared
from .filters import Rename
from .site import check_name
from .tags import gate, nesting, place, placed

T = TypeVar("T")
P = ParamSpec("P")


@transformation("jh.nest(f, scope=name)(x)")
def nest(f: Callable[P, T], *, scope: str, absolute: bool = False) -> Callable[P, T]:
    """Puts the sites of `f` under a scope, so that several calls can keep their own.

    >>> def layer(x):
    ...     return jh.sow(x + 1, "h")
    >>> def f(x):
    ...     return jh.nest(layer, scope="second")(jh.nest(layer, scope="first")(x))
    >>> jh.reap(f, allowlist="second/h")(0)
    {'second': {'h': Array(2, dtype=int32)}}

    Args:
        f: Any function.
        scope: A non-empty string. Reaps come back under `{scope: {...}}`, with paths `scope/name`.
        absolute: Whether to drop the scopes of the `nest`s around this one.

    Raises:
        HarvestError: In a harvest, if two sites get one path, or a name is also a scope.
    """
    check_name(scope, "A scope")
    return scoped(f, (scope,), bool(absolute))


def scoped(f: Callable[P, T], scope: tuple[str, ...], absolute: bool) -> Callable[P, T]:
    @functools.wraps(f, updated=())
    def nested(*args: P.args, **kwargs: P.kwargs) -> T:
        return _call_in_scope(f, scope, absolute, args, kwargs)

    return nested


def _call_in_scope(f: Any, scope: tuple[str, ...], absolute: bool, args: Any, kwargs: Any) -> Any:
    """This is outside the closure, or cloudpickle would have to copy our context variables."""
    if not gate.value.is_open or not scope:
        return f(*args, **kwargs)
    outer, listener, *_ = here = place.get()
    whole = scope if absolute else outer + scope

    def tell(frame: Frame, equation: Outermost) -> Any:
        if listener is not None:
            listener(whole, equation.survey)
        return unprepared(frame, equation)

    with nesting(scope, absolute), placed(here._replace(scope=whole)):
        frame = Frame(Context(Rename(scope, absolute)))
        out = interpret(frame, lambda: f(*args, **kwargs), tell)
    check_not_lazy(out, (args, kwargs), "`nest`")
    return out
