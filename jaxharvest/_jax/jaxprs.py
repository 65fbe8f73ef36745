"""Traces, evaluates and edits jaxprs, in the same way on each JAX that we support."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax._src import core, sharding_impls, util
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import lax
from jax.extend import linear_util as lu
from jax.extend.core import ClosedJaxpr, DebugInfo, Primitive, jaxprs_in_params, new_jaxpr_eqn
from jax.interpreters.ad import primitive_jvps
from jax.interpreters.partial_eval import dce_jaxpr, trace_to_jaxpr_dynamic

from .versions import private

Aval = Any
# Open or closed. They are two classes before JAX 0.11.2, and one since.
Jaxpr = Any
Params = dict[str, Any]

weak_cache = util.weakref_lru_cache
jvp_jaxpr = ad.jvp_jaxpr  # JAX 0.10 exports neither this nor the next.
split_by_unknowns = pe.partial_eval_jaxpr_nounits
split_for_remat = pe.partial_eval_jaxpr_custom
jaxprs_in = jaxprs_in_params

_DEBUG_INFO = DebugInfo("jaxharvest", "traced", None, None)


def primitive_named(name: str) -> Primitive:
    """One that JAX does not export. If this JAX has none, the result is in no program."""
    return next((p for p in primitive_jvps if p.name == name), Primitive(name))


def parts(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """Returns the open jaxpr and its constants."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, ())


def close(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else pe.close_jaxpr(jaxpr)


def hoist_consts(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Returns an open jaxpr that takes the constants as its first arguments, and the constants."""
    return pe.convert_constvars_jaxpr(jaxpr.jaxpr), list(jaxpr.consts)


def closure_convert(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """The same as a closed jaxpr, as a body must be. The constants may be tracers or weights."""
    jaxpr, consts = hoist_consts(jaxpr)
    return close(jaxpr), consts


def trace(f: Callable[..., Sequence[Any]], avals: Sequence[Aval], like: Jaxpr = None) -> Jaxpr:
    """Traces a flat function to a closed jaxpr, named after `like`. Never cached."""
    info = parts(like)[0].debug_info.with_unknown_names() if like else _DEBUG_INFO
    jaxpr, _, consts = trace_to_jaxpr_dynamic(lu.wrap_init(f, debug_info=info), avals)
    return ClosedJaxpr(jaxpr, consts)


def evaluate(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(*parts(jaxpr), *args)


def copy_into_trace(eqn: Any, args: Sequence[Any], source: Any) -> Sequence[Any] | None:
    """The results of an equation without bodies, if binding it would only stage it as it is.

    A copy is quicker, since its types are known. None means that it must be bound.
    """
    trace, primitive = core.trace_ctx.trace, eqn.primitive
    if type(trace) is not pe.DynamicJaxprTrace or eqn.effects or type(primitive) is not Primitive:
        return None
    rules = pe.custom_staging_rules, pe.const_fold_rules, pe.forwarding_rules
    if source.traceback is None or any(primitive in own for own in rules):
        return None
    if eqn.ctx is not core.current_jaxpr_eqn_context():
        return None
    tracers = []
    for atom, x in zip(eqn.invars, args, strict=True):
        if type(atom) is core.Literal:
            x = pe.DynamicJaxprTracer(trace, atom.aval, atom, source)
        elif type(x) is not pe.DynamicJaxprTracer or x._trace is not trace or x.aval != atom.aval:
            return None
        tracers.append(x)
    if primitive.is_high(*(x.aval for x in tracers), **eqn.params):
        return None
    avals = [var.aval for var in eqn.outvars]
    return trace.emit_eqn(tracers, avals, primitive, eqn.params, eqn.effects, source, eqn.ctx)


def convert(x: Any, dtype: Any, weak_type: bool) -> Any:
    """`lax.convert_element_type`, with a choice of whether the result is weakly typed."""
    return lax._convert_element_type(x, dtype, weak_type)


def has_tangents(jaxpr: Jaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs have a derivative in these inputs that is not a symbolic zero."""
    return list(jvp_jaxpr(close(jaxpr), inputs, instantiate=False)[1])


def prune(jaxpr: Jaxpr, used_outputs: Sequence[bool] | bool = True) -> Jaxpr:
    """Drops the unused outputs, and what no other output needs. Keeps every input."""
    open_jaxpr, consts = hoist_consts(close(jaxpr))
    pruned, _ = dce_jaxpr(open_jaxpr, used_outputs, instantiate=True)
    if not consts:
        return close(pruned)
    return trace(functools.partial(evaluate, pruned, *consts), jaxpr.in_avals, jaxpr)


def effects_of(jaxpr: Jaxpr, bound_axis: Hashable = None) -> Any:
    """The effects of an equation that calls `jaxpr` and binds one axis name."""
    return core.filter_named_axis_effects(core.positional_effects(jaxpr), [bound_axis])


def new_eqn(
    like: Any, primitive: Primitive, invars: list[Any], outvars: list[Any], **params: Any
) -> Any:
    """An equation with the source line and context of the equation `like`, if one is given."""
    _, effects = primitive.abstract_eval(*(v.aval for v in invars), **params)
    context = (like.source_info, like.ctx) if like else ()
    return new_jaxpr_eqn(invars, outvars, primitive, params, effects, *context)


def scan_counts(params: Params) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" not in params:  # Before JAX 0.11.2.
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def scan_params(params: Params, jaxpr: Jaxpr, consts: int, carry: int) -> Params:
    """The parameters of the same scan with another body."""
    if "ft_in" not in params:
        return dict(params, jaxpr=jaxpr, num_consts=consts, num_carry=carry)
    xs, ys = len(jaxpr.in_avals) - consts - carry, len(jaxpr.out_avals) - carry
    ft = private("flattree")
    ft_in, ft_out = (ft.pack(tuple(map(ft.nones, n))) for n in ((consts, carry, xs), (carry, ys)))
    return dict(params, jaxpr=jaxpr, ft_in=ft_in, ft_out=ft_out)


def jit_params(params: Params, jaxpr: Jaxpr) -> Params:
    """The parameters of the same jit with a body that has further inputs and outputs.

    Unless the jit `places_arrays`, the body may have any outputs.
    """
    ins, outs = len(jaxpr.in_avals), len(jaxpr.out_avals)
    defaults = {
        "in_shardings": (sharding_impls.UNSPECIFIED,) * ins,
        "in_layouts": (None,) * ins,
        "donated_invars": (False,) * ins,
        "out_shardings": (sharding_impls.UNSPECIFIED,) * outs,
        "out_layouts": (None,) * outs,
    }
    fitted = {k: (*params[k], *fill)[: len(fill)] for k, fill in defaults.items()}
    return dict(params, jaxpr=jaxpr, **fitted)


def places_arrays(params: Params) -> bool:
    """Whether a jit with these parameters sets the sharding or layout of an operand or result."""
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return any(layouts) or any(s is not sharding_impls.UNSPECIFIED for s in shardings)
