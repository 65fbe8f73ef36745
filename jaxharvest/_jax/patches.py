"""Patches through which a feature takes over a step of one of JAX's transformations.

Each runs JAX's own code unless the feature asks for the case at hand.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax._src import checkify, core
from jax._src.interpreters import ad, batching
from jax.extend import linear_util as lu
from jax.extend.core import Primitive, set_current_trace
from jax.interpreters.batching import fancy_primitive_batchers

from .custom import run_through
from .hooks import Monkeypatch
from .jaxprs import Jaxpr, Params, hoist_consts, jit_params
from .maps import beneath_lanes, trace_shard_map
from .name_stacks import marked
from .versions import private


def patch_batcher(primitive: Primitive, rule: Callable[..., Any]) -> Monkeypatch:
    """Batches with `rule(axis_data, args, dims, **params)`, unless that returns None."""

    def batch(original: Any, *args: Any, **params: Any) -> Any:
        return rule(*args, **params) or original(*args, **params)

    return Monkeypatch.around(fancy_primitive_batchers, primitive, batch)


def patch_batched_shard_map(wanted: Callable[[], bool], rule: Callable[..., Any]) -> Monkeypatch:
    """While `wanted()`, batches `shard_map` with `rule(jaxpr, axis_data, args, dims)`."""

    def process(original: Any, self: Any, primitive: Any, fun: Any, args: Any, **kw: Any) -> Any:
        if not wanted():
            return original(self, primitive, fun, args, **kw)
        with set_current_trace(self):
            closed, rebuild = trace_shard_map(primitive, fun, args, kw)
        jaxpr, consts = hoist_consts(closed)
        return rebuild(beneath_lanes(functools.partial(rule, jaxpr), [*consts, *args], self))

    return Monkeypatch.around(batching.BatchTrace, "process_shard_map", process)


def patch_vmap(wanted: Callable[[], bool], runner: Callable[..., Any]) -> Monkeypatch:
    """While `wanted()`, `jax.vmap` calls `runner(None, f, *args)` for its flat function `f`.

    The `vmap`'s entry of the name stack then follows one that is named "hooked".
    """

    def batch(original: Any, fun: Any, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs.get("transform_stack", True) and wanted()):
            return original(fun, *args, **kwargs)
        return _through(original(_through(fun, runner, None), *args, **kwargs), _marking, "hooked")

    return Monkeypatch.around(batching, "batch", batch)


def _through(fun: Any, runner: Callable[..., Any], how: Any) -> Any:
    is_wrapped = isinstance(fun, lu.WrappedFun)  # As it is in JAX 0.10.
    return run_through(fun, runner, how) if is_wrapped else functools.partial(runner, how, fun)


def _marking(name: str, f: Callable[..., Any], *args: Any) -> Any:
    with marked(name):
        return f(*args)


def patch_derivatives(wrap: Callable[[Any], Any]) -> list[Monkeypatch]:
    """Has `jvp`, `linearize`, `vjp` and all that is built on them differentiate `wrap(f)`."""

    def differentiate(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(wrap(f), *args, **kwargs)

    return [Monkeypatch.around(ad, name, differentiate) for name in ("jvp", "linearize")]


def patch_params(primitive: Primitive, edit: Callable[[Params], Params]) -> Monkeypatch:
    """Passes a primitive's parameters through `edit`, before any transformation sees them."""

    def wrap(bind: Any) -> Any:
        return lambda trace, xs, avals, params: bind(trace, xs, avals, edit(params))

    return Monkeypatch(primitive, "bind_with_trace", wrap)


def patch_checkify_rule(primitive: Primitive, see: Callable[[Params], Any]) -> Monkeypatch:
    """Calls `see` with the parameters of each such equation that `checkify` is about to rewrite."""

    def checked(rule: Any, *args: Any, **params: Any) -> Any:
        see(params)
        return rule(*args, **params)

    return Monkeypatch.around(checkify.error_checks, primitive, checked)


def patch_trace_state(beneath: Callable[[Any], Any]) -> Monkeypatch:
    """Has `get_opaque_trace_state` take `beneath(trace)` for the current trace."""

    def wrap(init: Any) -> Any:
        return lambda self, ref: init(self, beneath(ref())._weakref)

    return Monkeypatch(core.OpaqueTraceState, "__init__", wrap)


def patch_dispatch(
    compiled_as: Callable[[Any, Params, Any], tuple[Jaxpr, Any] | None],
) -> Monkeypatch:
    """Lets a `jit` that is called under a trace of ours be dispatched as if under none.

    `compiled_as(trace, params, out_tree)` returns None to decline, or the jaxpr to compile and the
    tree of its results, which `jit_params` must fit. JAX files the executable under the trace, and
    the next such call never leaves C++. So the answer must be the same for as long as the trace
    object lives.
    """

    def dispatch(run: Any, p: Any, *args: Any) -> Any:
        if (body := compiled_as(core.trace_ctx.trace, p.params, p.out_tree)) is None:
            return run(p, *args)
        if body[0] is not p.params["jaxpr"]:
            p = p._replace(params=jit_params(p.params, body[0]), out_tree=body[1])
        with set_current_trace(core.eval_trace):
            return run(p, *args)

    return Monkeypatch.around(private("pjit"), "_run_python_pjit", dispatch)
