"""Tells `tap` which values are a layer's input and results, which its scope alone does not show.

Adapters send each call of a layer through `call_layer`. Outside `tap`, that just makes the call.
"""

import contextvars
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from .. import _jax
from .._base import is_jax_array, partition
from .._host import active_follower, note, twin_of
from .arguments import Argument, Arguments, compared_arrays, signature_of
from .registry import frameworks
from .values import followed, is_array, is_fixed, is_value, passed_on

# The trace whose jaxpr goes straight to `tap`. JAX will not rename its variables, so a layer there
# can remember its results without a note, which makes tracing faster.
unrewritten: contextvars.ContextVar[Any] = contextvars.ContextVar("unrewritten", default=None)


class LayerCall:
    """The entry of the name stack that follows a layer's scope. It prints as nothing.

    The layer's input and results are in the notes whose name stacks end with this entry.

    Attributes:
        is_idle: Whether it computed none of its results, as dropout does in evaluation.
        is_compared: Whether its input is another argument too, and has to stay the same object.
        results: The variables of its results, if it ran in the `unrewritten` trace.
        parameters: The names of its arguments and positions, if `tap` wants any argument.
        arguments: Those that `tap` wants.
        in_order: Whether its results are numbered as it returns them, and the first is its value.
        has_lead: Whether it returns a tuple or a list that starts with an array.
        tied: The positions and keywords of the arguments, and "in", that share memory with another
            tensor in a way that a plant would have to undo.
        tied_results: The same for the numbers of its results.
    """

    name = "layer"
    has_input = has_results = is_idle = is_compared = in_order = has_lead = False
    results: Sequence[Any] = ()
    parameters: Sequence[str] | None = None
    arguments: Mapping[str, Argument] = {}

    def __init__(self) -> None:
        self.tied: set[Hashable] = set()
        self.tied_results: set[int] = set()

    def wrap(self, stack: list[str]) -> None:
        pass

    def note_results(self, results: Sequence[Any], in_order: bool = False) -> None:
        self.in_order = in_order
        if results:
            self.has_results = True
            self.results = _jax.variables_in(unrewritten.get(), results)
            if not self.results:
                note("results", *map(twin_of, results))


def running_layer() -> LayerCall | None:
    """The call that `call_layer` has just begun, for an `f` that notes its own results."""
    return next((x for x in _jax.current_name_stack()[-1:] if isinstance(x, LayerCall)), None)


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
    first = None if _jax.scopes_only.value else input_of(method or f, args, kwargs)
    if first is not None:
        call.has_input = True
        if (visible := followed(first)) is not first:
            args, kwargs = _with((args, kwargs), first, visible)
        first = visible
        if (follower := active_follower()) and follower.may_change():
            # A plant at the `q` of `attention(h, h)` must not reach the other argument.
            uses, rebuild = partition((args, kwargs), lambda x: x is visible, _is_object)
            call.is_compared = len(uses) > 1 and id(first) in compared_arrays(
                method or f, args, kwargs
            )
            if len(uses) > 1 and not call.is_compared:
                args, kwargs = rebuild(map(passed_on, uses))
                first = input_of(method or f, args, kwargs)
        note("fixed input" if is_fixed(first) else "input", twin_of(first))
    aliases: Sequence[Any] = ()
    if wanted := _jax.wanted_arguments.value:
        own = Arguments(wanted, method or f, args, kwargs)
        args, kwargs, aliases = own.args, own.kwargs, own.aliases
        out = own.finish(f(*args, **kwargs))
        call.parameters, call.arguments = own.names, own.noted
    else:
        out = f(*args, **kwargs)
    if call.in_order:
        return out
    results = [out] if is_jax_array(out) else partition(out, is_value)[0]
    new = (x for x in results if not any(x is alias for alias in aliases))
    if may_pass and results and not any(_jax.is_made_in(twin_of(x), call) for x in new):
        first = input_of(method or f, args, kwargs)
        result = next((x for x in results if x is first), results[0])
        results, call.is_idle = [passed_on(result)], True
        out = _with(out, result, results[0])
    call.has_lead = len(results) > 1 and isinstance(out, tuple | list) and out[0] is results[0]
    call.note_results(results)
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


def _is_object(x: Any) -> bool:
    return not isinstance(x, tuple | list | Mapping)


def input_of(method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The first positional array. Without one, the first array in the order of the signature."""
    if (first := next(filter(is_array, args), None)) is not None:
        return first
    order = signature_of(method).defaults if len(kwargs) > 1 else ()
    keywords = [kwargs[name] for name in dict.fromkeys([*order, *kwargs]) if name in kwargs]
    found, _ = partition([*args, *keywords], is_value, _is_object)
    found = found or partition(args, is_value, _is_model)[0]
    return next(iter(found), None)


def _is_model(x: Any) -> bool:
    return callable(x) or any(isinstance(x, framework.holders) for framework in frameworks())


def _with(tree: Any, old: Any, new: Any) -> Any:
    found, rebuild = partition(tree, lambda x: x is old)
    return rebuild([new] * len(found))
