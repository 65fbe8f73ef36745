"""Where JAX's transformations would lose, repeat or merge sites, before a harvest can see them.

Installed at the first harvest. Code that holds no site gets JAX's own rule.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxprs_in_params, primitives

from .. import _compat
from .._compat import Aval, Jaxpr, Params
from .._errors import UnsupportedError
from .._frameworks import loans
from .._interpreter import deferred
from .._interpreter.branches import every_branch, needs_own_rule
from .._interpreter.custom import FLAGS
from .._interpreter.handler import Claim, Handler, Lane
from .._interpreter.replay import transform
from .._interpreter.survey import refuse_inside, survey_equation, survey_jaxpr
from .._interpreter.trace import beneath_handlers, compiled_as
from .filters import Replay
from .gate import Gate, gate
from .primitives import SCOPED, echo_p, sow_effect, sow_p
from .site import Sown

REHEARSAL = "rehearsal"


def install() -> None:
    _install_once()
    _compat.define_sparsify(sow_p, _sow_sparse)
    _compat.define_jet(sow_p, _sow_jet)
    loans.install(_rehearsed)


def _rehearsed(f: Callable[..., Any]) -> Callable[..., Any]:
    """For code that a framework runs only to learn about it: it holds no sites of any kind."""

    @functools.wraps(f)
    def rehearse(*args: Any, **kwargs: Any) -> Any:
        if not gate.value.read:
            return f(*args, **kwargs)
        with gate(Gate(state=gate.value.state)), _compat.marked(REHEARSAL):
            return f(*args, **kwargs)

    return rehearse


def _sow_sparse(*args: Any, sown: Sown) -> list[Any]:
    """Under `sparsify` a leaf turns out to be a sparse array, which is itself a pytree."""
    count = sown.tree.num_leaves
    leaves, tree = jax.tree.flatten(jax.tree.unflatten(sown.tree, args[:count]))
    outs = sow_p.bind(*leaves, *args[count:], sown=sown.but(tree=tree))
    if not sown.editable:
        return []
    value = jax.tree.unflatten(tree, outs[: len(leaves)])
    return [*sown.tree.flatten_up_to(value), *outs[len(leaves) :]]


def _sow_jet(xs: Sequence[Any], series: Any, sown: Sown) -> tuple[list[Any], list[Any]]:
    if sown.editable:
        raise UnsupportedError(
            f"{sown} is under `jet`, where it can be reaped, but not while anything is planted or "
            "its gradient is taken. Put the harvest inside the function that `jet` expands."
        )
    return sow_p.bind(*xs, sown=sown), []


@_compat.once
def _install_once() -> None:
    _compat.hook_batcher(primitives.cond_p, _batch_cond)
    _compat.hook_batcher(primitives.while_p, _batch_while)
    _compat.hook_batched_shard_map(_is_deferring, _batch_shard_map)
    _compat.hook_bind(primitives.custom_jvp_call_p, _keep_gate_open)
    _compat.hook_bind(primitives.custom_jvp_call_p, _compat.name_defjvps)  # It runs first.
    _compat.hook_bind(primitives.custom_vjp_call_p, _keep_gate_open)
    _compat.hook_bind(_compat.hi_primitive_p, _refuse_flagged)
    _compat.hook_bind(_compat.custom_vmap_p, _refuse_custom_vmap)
    _compat.hook_checkify(primitives.while_p, _refuse_checked_condition)
    _compat.hook_split_while(sow_effect, lambda jaxpr: transform(jaxpr, Replay()), _is_editable)
    _compat.keep_inside_scans(sow_effect)
    _compat.hook_inlining()
    _compat.mark_checkify()
    _compat.hook_trace_state(beneath_handlers)
    _compat.hook_dispatch(compiled_as)


@dataclasses.dataclass(frozen=True)
class _Find(Handler):
    """Surveys the sows and echoes in a jaxpr, and the custom rules that may hold some."""

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive is sow_p or primitive is echo_p:
            return Claim(params["sown"].editable, params["sown"])
        return Claim(True, params[SCOPED[primitive]]) if primitive in SCOPED else None


def _is_editable(params: Params) -> bool:
    return any(True in survey_jaxpr(jaxpr, _Find()) for jaxpr in jaxprs_in_params(params))


def _is_deferring() -> bool:
    return gate.value.is_open and deferred.may_defer()


def _must_defer(params: Params) -> bool:
    jaxprs = list(jaxprs_in_params(params))
    if any(sow_effect in jaxpr.effects for jaxpr in jaxprs):
        return deferred.may_defer()
    return _is_deferring() and any(survey_jaxpr(jaxpr, _Find()) for jaxpr in jaxprs)


def _batch_cond(original: Any, axis_data: Any, args: Any, dims: Any, **params: Any) -> Any:
    """With a batched index, JAX would run every branch on every lane."""
    if dims[0] is not None and _must_defer(params):
        bind = functools.partial(primitives.cond_p.bind, **params)
        return deferred.defer(bind, axis_data, args, dims)
    if dims[0] is not None and needs_own_rule(axis_data, args, dims, **params):
        return deferred.batch(functools.partial(every_branch, **params), axis_data, args, dims)
    return original(axis_data, args, dims, **params)


def _batch_while(original: Any, axis_data: Any, args: Any, dims: Any, **params: Any) -> Any:
    """With a batched condition, JAX would run the body on lanes that have finished."""
    bind = functools.partial(primitives.while_p.bind, **params)
    if _must_defer(params):
        lane = Lane(**_compat.vmap_axis(axis_data))
        batched, _ = deferred.batch_now(deferred.trace_lane(bind, lane, args, dims), lane, dims)
        (loop,) = (eqn for eqn in batched.eqns if eqn.primitive is primitives.while_p)
        if loop.params["cond_jaxpr"].out_avals[0].ndim > params["cond_jaxpr"].out_avals[0].ndim:
            return deferred.defer(bind, axis_data, args, dims)
    return original(axis_data, args, dims, **params)


def _batch_shard_map(jaxpr: Jaxpr, axis_data: Any, args: Any, dims: Any) -> Any:
    """JAX would move the `vmap` inside the `shard_map`, and so swap their axes."""
    rule = deferred.defer if _must_defer({"jaxpr": jaxpr}) else deferred.batch
    return rule(functools.partial(_compat.evaluate, jaxpr), axis_data, args, dims)


def _refuse_flagged(params: Params) -> Params:
    """Some high-level primitives have no rule, and a derivative would rewrite them unseen."""
    if gate.value.is_open and _compat.hi_primitive_kind(params) in FLAGS:
        survey_equation(_Find(), _compat.hi_primitive_p, params, ())
    return params


def _refuse_custom_vmap(params: Params) -> Params:
    """A `vmap` would put the rule in place of the function, and so drop its sites."""
    if sow_effect in params["call"].effects:
        refuse_inside(survey_jaxpr(params["call"], _Find()), "`custom_vmap`")
    return params


def _refuse_checked_condition(params: Params) -> None:
    """`checkify` runs the condition of a `while` twice for each step."""
    if sow_effect in params["cond_jaxpr"].effects:
        survey = survey_jaxpr(params["cond_jaxpr"], _Find())
        refuse_inside(survey, "the condition of a `while_loop` under `checkify`")


def _keep_gate_open(params: Params) -> Params:
    """A rule is traced when it is first needed, maybe after the harvest, and then memoised."""
    fun, *rules = params["subfuns"]
    if not gate.value.is_open or _compat.is_jax_function(fun, rules[0]):
        return params
    then = gate.value.union(Gate(in_rule=frozenset([True] * (len(rules) == 1))))
    rules = [_compat.run_through(rule, _with_gate, then) for rule in rules]
    return dict(params, subfuns=(fun, *rules))


def _with_gate(then: Gate, f: Callable[..., Any], *args: Any) -> Any:
    with gate(gate.value.union(then)):
        return f(*args)
