"""Checks the functions and options that users pass, and names the wrappers that we return."""

import contextlib
import functools
import inspect
import operator
import types
from collections.abc import (
    Callable,
    Collection,
    Mapping,
    Sequence,
)
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.extend.core import valid_jaxtype

from .errors import SignatureError, UsageError, closest

F = TypeVar("F", bound=Callable[..., Any])


def transformation(usage: str) -> Callable[[F], F]:
    """Decorates a function that transforms another, so that it refuses the usual mistakes.

    Those are passing the result of `f` for `f`, and passing the arguments of `f` along with it.
    """

    def decorate(transform: F) -> F:
        name = transform.__name__

        @functools.wraps(transform)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if len(args) > (most := transform.__code__.co_argcount):
                raise SignatureError(
                    f"`{name}` got {len(args)} positional arguments, but takes {most}, and options "
                    "as keywords. The arguments of the function come in a second call: "
                    f"`{usage}`."
                )
            checked_function(args[0] if args else kwargs.get("f", transform), name, usage)
            return transform(*args, **kwargs)

        return cast(F, checked)

    return decorate


def checked_function(f: Any, taker: str, usage: str) -> Any:
    """Returns `f` if it is callable. `taker` is the name of our function that was given it."""
    if not callable(f) and callable(getattr(f, "apply", None)):
        raise UsageError(f"`{taker}` takes a function. Pass `model.apply`, as in `{usage}`.")
    if not callable(f):
        raise UsageError(
            f"`{taker}` takes a function, but got {f!r:.60}. Pass the function itself and not its "
            f"result, as in `{usage}`."
        )
    return f


def checked_callable(f: Any, taker: str) -> Any:
    """For a function that is not the one transformed, such as a rule."""
    if not callable(f):
        raise UsageError(f"`{taker}` takes a function, but got {f!r:.60}.")
    return f


def call_or_explain(f: Any, args: Sequence[Any], kwargs: Mapping[str, Any], advice: str) -> Any:
    """`f(*args, **kwargs)`, for arguments that we chose. `advice` is for when they do not fit."""
    try:
        return f(*args, **kwargs)
    except TypeError as error:
        if why := signature_mismatch(f, args, kwargs):
            raise SignatureError(f"{advice} Python says: {why}.") from error
        raise


def signature_mismatch(f: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    with contextlib.suppress(ValueError):  # Not every callable has a signature.
        try:
            inspect.signature(f).bind(*args, **kwargs)
        except TypeError as error:
            return str(error)
    return None


def check_options(given: Mapping[str, Any], known: Collection[str], taker: str) -> None:
    for name in given.keys() - known:
        likely = ", ".join(closest(name, known))
        raise UsageError(f"`{taker}` has no option {name!r}. The closest are: {likely}.")


def checked_size(size: Any, what: str) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(size, bool) and operator.index(size) > 0:
            return operator.index(size)
    raise UsageError(f"{what} must be a positive integer, but got {size!r:.60}.")


def checked_loss(out: Any, has_aux: bool, taker: str) -> tuple[Any, Any]:
    if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
        raise UsageError("With `has_aux`, the function must return a pair `(loss, aux)`.")
    loss, aux = out if has_aux else (out, None)
    aval = jax.typeof(loss) if valid_jaxtype(loss) else None
    if aval is None or aval.shape or not jnp.issubdtype(aval.dtype, jnp.floating):
        got = f"a {type(loss).__name__}" if aval is None else aval.str_short()
        raise UsageError(
            f"`{taker}` needs a loss that is one real float, but the function returns {got}. "
            "Sum it, or pass `has_aux=True` and return `(loss, aux)`."
        )
    return loss, aux


def like(f: Any, wrapper: Any) -> Any:
    """Gives `wrapper` the name, docstring and signature of `f`, but none of its attributes."""
    wrapper.__name__ = wrapper.__qualname__ = type(f).__name__
    return functools.update_wrapper(wrapper, f, updated=())


def with_leading(f: Any, wrapper: Any, *names: str) -> Any:
    """Like `like`, with more arguments in front. `jit` finds static ones by the signature."""
    wrapper = like(f, wrapper)
    with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
        signature, first = inspect.signature(f), []
        for name in names:
            while name in signature.parameters:
                name += "_"
            first.append(inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY))
        wrapper.__signature__ = signature.replace(
            parameters=[*first, *signature.parameters.values()]
        )
    return wrapper


def unbound(f: Any) -> Any:
    """The callable that partials and methods bind arguments of."""
    while type(f) in (functools.partial, types.MethodType):
        f = f.func if type(f) is functools.partial else f.__func__
    return f
