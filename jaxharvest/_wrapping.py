"""What every function that takes a function and returns another needs."""

import contextlib
import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any

from ._errors import UsageError, closest


def checked_function(f: Any, taker: str) -> Any:
    if not callable(f) and callable(getattr(f, "apply", None)):
        raise UsageError(f"`{taker}` takes a function. Write `{taker}(model.apply)`.")
    if not callable(f):
        raise UsageError(
            f"`{taker}` takes a function, but got {f!r:.60}. Write `{taker}(f)(x)`, "
            f"not `{taker}(f(x))`."
        )
    return f


def check_options(given: Mapping[str, Any], known: Collection[str], taker: str) -> None:
    for name in given.keys() - known:
        likely = ", ".join(closest(name, known))
        raise UsageError(f"`{taker}` has no option {name!r}. The closest are: {likely}.")


def checked_size(size: Any, what: str) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(size, bool) and operator.index(size) > 0:
            return operator.index(size)
    raise UsageError(f"{what} must be a positive integer, but got {size!r:.60}.")


def like(f: Any, wrapper: Any) -> Any:
    """Gives `wrapper` the name, docstring and signature of `f`, but none of its attributes."""
    wrapper.__name__ = wrapper.__qualname__ = type(f).__name__
    return functools.update_wrapper(wrapper, f, updated=())
