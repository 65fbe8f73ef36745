"""The name stack: the `named_scope`s and transformations around each equation.

Each entry into a scope makes a new object. `tap` relies on that to tell two executions of one scope
apart, so the patches here keep that true while it traces.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import checkify, core
from jax._src import source_info_util as source_info
from jax._src.interpreters import batching
from jax._src.interpreters import partial_eval as pe
from jax.extend import source_info_util
from jax.extend.core.primitives import jit_p

from .hooks import Monkeypatch
from .jaxprs import Jaxpr
from .traces import staging_trace

# Set while `tap` traces. The hooks then keep each scope's equations together, and its calls apart.
keeping_scopes: Any = jax.make_user_context(False)
# Set as well if `tap` wants no site with a suffix, such as a layer's input.
scopes_only: Any = jax.make_user_context(False)
# The names of the layers' arguments that `tap` wants. All three are in JAX's cache keys.
wanted_arguments: Any = jax.make_user_context(frozenset())
# A trace whose equations will run one by one. Its calls of `jit` stay whole. The flag says
# whether they will be differentiated, which makes several operations of one.
run_eagerly: contextvars.ContextVar[tuple[Any, bool]]
run_eagerly = contextvars.ContextVar("run_eagerly", default=(None, False))
# `with marked(name)` adds an entry that is no scope. Equations keep it when JAX rewrites them.
marked = source_info_util.transform_name_stack
# The mark of a `cond` that we made or rewrote. JAX's own batching may fail on its operands' types.
OUR_COND = "harvested"


def name_stack(eqn: Any) -> tuple[Any, ...]:
    """The scopes and transformations around an equation, within its jaxpr. Each has a `name`."""
    return eqn.source_info.name_stack.stack


def current_name_stack() -> tuple[Any, ...]:
    return source_info_util.current_name_stack().stack


def is_scope(entry: Any) -> bool:
    return type(entry) is source_info.Scope


def is_marked(name: str) -> bool:
    """Whether the running code, or the equation being evaluated, is under `marked(name)`."""
    return any(entry.name == name and not is_scope(entry) for entry in current_name_stack())


def is_transposed(eqn: Any) -> bool:
    stack = name_stack(
        eqn
    )  # Entries are tuples, so the quick test also finds a scope of that name.
    return ("transpose",) in stack and any(e == ("transpose",) and not is_scope(e) for e in stack)


def current_scopes() -> list[str]:
    return [entry.name for entry in current_name_stack() if is_scope(entry)]


def innermost_scope() -> str:
    """The name of the last entry of the name stack, if that is a scope."""
    stack = current_name_stack()
    return stack[-1].name if stack and is_scope(stack[-1]) else ""


def push_for_scope(entry: Any) -> None:
    """Adds an entry, with a `name` and a `wrap`, to the name stack until the running scope ends."""
    stack = source_info_util.NameStack((*current_name_stack(), entry))
    source_info_util.set_name_stack(stack).__enter__()


def is_made_in(x: Any, entry: Any) -> bool:
    """Whether the equation that computed a traced value has this entry in its name stack."""
    while isinstance(x, jax.core.Tracer) and not isinstance(x, pe.DynamicJaxprTracer):
        x = x.val if isinstance(x, batching.BatchTracer) else getattr(x, "primal", None)
    eqn = x.parent if isinstance(x, jax.core.Tracer) else None
    return eqn is not None and any(other is entry for other in name_stack(eqn))


def variables_in(trace: Any, values: Sequence[Any]) -> list[Any]:
    """The values' variables, if `trace` is the current one and made all of them. Otherwise none."""
    is_own = (isinstance(x, pe.DynamicJaxprTracer) and x._trace is trace for x in values)
    return [x.val for x in values] if core.trace_ctx.trace is trace and all(is_own) else []


def is_scope_empty() -> bool:
    """Whether a jaxpr is being traced, and has no equation in the running scope."""
    trace, scope = staging_trace(), current_name_stack()[-1]
    if trace is None or trace.frame.auto_dce:  # Such a jaxpr holds only tangents.
        return False
    return not any(e is scope for eqn in trace.frame.tracing_eqns[-1:] for e in name_stack(eqn))


def patch_scope_exit(ends: Callable[[], None]) -> Monkeypatch:
    """While `tap` traces, calls `ends` as the last thing in each `named_scope`."""

    def leave_scope(leave: Any) -> Any:
        def patched(self: Any, kind: Any, *error: Any) -> None:
            try:
                if keeping_scopes.value and kind is None and innermost_scope():
                    ends()
            finally:
                leave(self, kind, *error)

        return patched

    return Monkeypatch(source_info_util.extend_name_stack, "__exit__", leave_scope)


def patch_inlining() -> Monkeypatch:
    """Two inlined calls of one `jit` share its scope objects. This puts a new entry before them."""

    def inline_apart(inline: Any, trace: Any, source: Any, jaxpr: Jaxpr, *args: Any) -> Any:
        if keeping_scopes.value and any(map(name_stack, jaxpr.eqns)):
            source = source.replace(name_stack=source.name_stack.transform("inlined"))
        return inline(trace, source, jaxpr, *args)

    return Monkeypatch.around(pe, "inline_jaxpr_into_trace", inline_apart)


def patch_whole_calls() -> Monkeypatch:
    """Functions such as `jnp.mean` are inlined, and would round otherwise if run in pieces."""
    usual = jax.Inline.AUTO if hasattr(jax, "Inline") else False

    def keep_whole(stage: Any, trace: Any, source: Any, *args: Any, **params: Any) -> Any:
        eager, is_differentiated = run_eagerly.get()
        if trace is eager and (is_differentiated or not _is_one_operation(params["jaxpr"])):
            _inlining[params["jaxpr"]], params["inline"] = params["inline"], usual
        return stage(trace, source, *args, **params)

    return Monkeypatch.around(pe.custom_staging_rules, jit_p, keep_whole)


def as_called(eqn: Any) -> Any:
    """A call that was kept whole, with its own `inline`, which decides how a transpose is run."""
    if eqn.primitive is not jit_p or (inline := _inlining.get(eqn.params["jaxpr"])) is None:
        return eqn
    return eqn.replace(params=dict(eqn.params, inline=inline))


_inlining: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _is_one_operation(jaxpr: Jaxpr) -> bool:
    """Whether XLA has nothing to fuse in it, and no literal to fold, as a divisor would be."""
    eqns = [eqn for eqn in jaxpr.eqns if eqn.primitive.name not in _EXACT]
    return len(eqns) < 2 and not any(type(x) is core.Literal for e in eqns for x in e.invars)


_EXACT = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}


def patch_checkify_scopes() -> Monkeypatch:
    """`checkify` adds values to the scopes that it rewrites. This has it mark them."""

    def marking(rewrite: Any, *args: Any) -> Any:
        with marked("checkify") if keeping_scopes.value else contextlib.nullcontext():
            return rewrite(*args)

    return Monkeypatch.around(checkify, "checkify_jaxpr_flat", marking)
