"""Tells `tap` which values are a layer's input and results, which its scope alone does not show.

Adapters send each call of a layer through `call_layer`. Outside `tap`, that just makes the call.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._base import is_jax_array, partition
from .._host import active_follower, can_follow, is_proxy, note, plain, twin_of
from .registry import frameworks

# The trace whose jaxpr goes straight to `tap`. JAX will not rename its variables, so a layer there
# can remember its results without a note, which makes tracing faster.
unrewritten: contextvars.ContextVar[Any] = contextvars.ContextVar("unrewritten", default=None)


class LayerCall:
    """The entry of the name stack that follows a layer's scope. It prints as nothing.

    The layer's input and results are in the notes whose name stacks end with this entry.

    Attributes:
        is_idle: Whether it computed none of its results, as dropout does in evaluation.
        results: The variables of its results, if it ran in the `unrewritten` trace.
    """

    name = "layer"
    has_input = has_results = is_idle = False
    results: Sequence[Any] = ()

    def wrap(self, stack: list[str]) -> None:
        pass


def call_layer(
    scope: str,
    f: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    method: Any = None,
    may_pass: bool = True,
) -> Any:
    """Calls the layer `f`, and notes its input and results if `tap` is tracing.

    Args:
        scope: How the name of the layer's scope starts. If that is not running, `f` is just called.
        method: A function with the signature of `f`, if `f` is a wrapper that hides it.
        may_pass: Whether a call that computes none of its results has a site all the same.
    """
    running = _jax.keeping_scopes.value and _jax.innermost_scope()
    if not running or not running.startswith(scope) or _jax.is_under_foreign_trace():
        return f(*args, **kwargs)
    _jax.push_for_scope(call := LayerCall())
    first = None if _jax.scopes_only.value else _input(method or f, args, kwargs)
    if first is not None:
        call.has_input = True
        if (followed := _followed(first)) is not first:
            args, kwargs = _with((args, kwargs), first, followed)
        first = followed
        if (follower := active_follower()) and follower.may_change():
            # A plant at the `q` of `attention(h, h)` must not reach the other argument.
            uses, rebuild = partition((args, kwargs), lambda x: x is followed, _is_object)
            if len(uses) > 1:
                args, kwargs = rebuild(map(_passed_on, uses))
                first = _input(method or f, args, kwargs)
        is_fixed = isinstance(first, np.ndarray | np.generic) and not is_proxy(first)
        note("fixed input" if is_fixed else "input", twin_of(first))
    out = f(*args, **kwargs)
    results = [out] if is_jax_array(out) else partition(out, _is_value)[0]
    if may_pass and results and not any(_jax.is_made_in(twin_of(x), call) for x in results):
        first = _input(method or f, args, kwargs)
        result = next((x for x in results if x is first), results[0])
        results, call.is_idle = [_passed_on(result)], True
        out = _with(out, result, results[0])
    if results:
        call.has_results = True
        call.results = _jax.variables_in(unrewritten.get(), results)
        if not call.results:
            note("results", *map(twin_of, results))
    return out


def as_layer(wrapper: Any, variable: str, may_pass: bool = True) -> _jax.Monkeypatch:
    """Sends a method through `call_layer`. `wrapper` opens its scope, and closes over it."""

    def call(method: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _jax.keeping_scopes.value:
            return method(self, *args, **kwargs)
        return call_layer("", functools.partial(method, self), args, kwargs, may_pass=may_pass)

    while variable not in wrapper.__code__.co_freevars:
        wrapper = wrapper.__wrapped__
    cell = wrapper.__closure__[wrapper.__code__.co_freevars.index(variable)]
    return _jax.Monkeypatch.around(cell, "cell_contents", call)


def _is_array(x: Any) -> bool:
    return is_jax_array(x) or (isinstance(x, np.ndarray | np.generic) and can_follow(plain(x)))


def _is_value(x: Any) -> bool:
    return is_proxy(x) or _is_array(x)


def _is_object(x: Any) -> bool:
    return not isinstance(x, tuple | list | Mapping)


def _input(method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The first positional array. Without one, the first array in the order of the signature."""
    if (first := next(filter(_is_array, args), None)) is not None:
        return first
    order: list[str] = []
    with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
        order += inspect.signature(method).parameters if len(kwargs) > 1 else ()
    keywords = [kwargs[name] for name in dict.fromkeys([*order, *kwargs]) if name in kwargs]
    found, _ = partition([*args, *keywords], _is_value, _is_object)
    found = found or partition(args, _is_value, _is_model)[0]
    return next(iter(found), None)


def _is_model(x: Any) -> bool:
    return callable(x) or any(isinstance(x, framework.holders) for framework in frameworks())


def _with(tree: Any, old: Any, new: Any) -> Any:
    found, rebuild = partition(tree, lambda x: x is old)
    return rebuild([new] * len(found))


def _followed(x: Any) -> Any:
    """An input that the function closes over, in a form whose uses the jaxpr shows."""
    if is_proxy(x) or isinstance(x, jax.core.Tracer):
        return x
    if not x.ndim:  # It would be a literal.
        return _passed_on(x)
    if is_jax_array(x) or not (follower := active_follower()):
        return x
    return follower.follow(x, known := follower.constant(x), known)


def _passed_on(x: Any) -> Any:
    """The same value as a new variable, so that a plant can reach it and not the original."""
    if is_jax_array(x):
        return jnp.copy(x) if mask_of(x) is None else with_mask(x, mask_of(x))
    follower = active_follower()
    return follower.passed_on(x) if follower else x


def with_mask(array: Any, mask: Any) -> Any:
    """An array that takes the place of another must keep its mask, or later layers change."""
    if mask is not None:
        array = jnp.copy(array)  # It may be the caller's.
        for framework in frameworks():
            framework.set_mask(array, mask)
    return array


def mask_of(array: Any) -> Any:
    """The mask that a framework has attached to this array object, as Keras does, or None."""
    masks = (framework.mask_of(array) for framework in frameworks())
    return next((mask for mask in masks if mask is not None), None)
