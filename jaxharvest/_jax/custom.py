"""Functions with a custom JVP or VJP, and the high-level primitives that may implement them.

JAX passes such a function and its rules as `WrappedFun`s, and traces a rule only when it is needed.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

from jax.extend import linear_util as lu
from jax.extend.core import Primitive

from .jaxprs import Jaxpr, Params, primitive_named, trace, weak_cache
from .name_stacks import keeping_scopes, scopes_only, wanted_arguments
from .sources import JAX_FOLDER

custom_vmap_p = primitive_named("custom_vmap_call")
hi_primitive_p = primitive_named("call_hi_primitive")


def name_defjvps(params: Params) -> Params:
    """`defjvps` wraps users' rules in a function of JAX's. This gives that their file and line.

    It would otherwise pass for a rule of JAX's own. Its name stays, since jaxprs print that.
    """
    fun, rule, *_ = params["subfuns"]
    if getattr(rule.f, "__qualname__", "") != "custom_jvp.defjvps.<locals>.jvp":
        return params
    cell = rule.f.__closure__[rule.f.__code__.co_freevars.index("jvps")]
    for given in filter(None, cell.cell_contents):
        code = getattr(given, "__code__", None)
        if not code or not code.co_filename.startswith(JAX_FOLDER):
            source = f"{code.co_filename}:{code.co_firstlineno}" if code else "<unknown>:0"
            info = rule.debug_info._replace(func_src_info=f"jvp at {source}")
            return dict(params, subfuns=(fun, rule.replace_debug_info(info)))
    return params


def lazy_rule(params: Params) -> Any:
    """The rule, not yet traced, in the parameters of a custom JVP or VJP equation."""
    return params.get("jvp_jaxpr_fun") or params["fwd_jaxpr_thunk"]


def map_rule(params: Params, f: Callable[[Any, Jaxpr], Jaxpr], how: Hashable) -> Params:
    """These parameters, with `f(how, jaxpr)` for the rule's jaxpr, once that is traced."""
    name = "jvp_jaxpr_fun" if "jvp_jaxpr_fun" in params else "fwd_jaxpr_thunk"
    return dict(
        params, **{name: run_through(params[name], _map_traced, (f, how, wanted_arguments.value))}
    )


def _map_traced(mapping: Any, thunk: Callable[..., Any], *zeros: Any) -> Any:
    f, how, arguments = mapping
    with keeping_scopes(True), scopes_only(False), wanted_arguments(arguments):
        jaxpr, *rest = thunk(*zeros)
    return f(how, jaxpr), *rest


def wrap_like(f: Callable[..., Any], like: Any) -> Any:
    """`f` in the form that custom JVP and VJP primitives take their functions in."""
    return lu.wrap_init(f, debug_info=like.debug_info)


@lu.transformation2
def run_through(f: Callable[..., Any], runner: Callable[..., Any], how: Any, *args: Any) -> Any:
    """`run_through(fun, runner, how)` is `fun`, called as `runner(how, fun, *args)`."""
    return runner(how, f, *args)


def has_run(fun: Any) -> bool:
    with contextlib.suppress(lu.StoreException):
        return bool([store.val for store in fun.stores if store is not None])
    return False


def forget_run(fun: Any) -> None:
    """JAX takes a custom call's output tree from the function that ran, and fails if two did."""
    for store in fun.stores:
        if store is not None:
            store.reset()


def hi_primitive_kind(params: Params) -> str | None:
    """The class of a `call_hi_primitive` equation, unless it is known to call no user code."""
    prim = params["_prim"]
    if type(prim).__module__.startswith("jax._src.numpy"):
        return None
    while type(prim).__name__ == "VmapOf":  # JAX 0.10 batches by wrapping.
        prim = prim.prim
    return type(prim).__name__


def expand_hi_primitive(primitive: Primitive, params: Params) -> Jaxpr:
    return trace(functools.partial(primitive.to_lojax, **params), params["_prim"].in_avals_flat)


@weak_cache(maxsize=None, trace_context_in_key=False)
def expansion(prim: Any) -> Jaxpr:
    """The jaxpr that an equation's `_prim` stands for. It is one object while `prim` lives."""
    with keeping_scopes(True), scopes_only(False):
        return expand_hi_primitive(hi_primitive_p, {"_prim": prim})
