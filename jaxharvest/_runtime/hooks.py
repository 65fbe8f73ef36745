"""Where JAX's transformations would lose, repeat or merge sites, before a harvest can see them.

Installed at the first harvest. Code that holds no site gets JAX's own rule.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxprs_in_params, primitives

from .. import _jax
from .._base import UnsupportedError
from .._frameworks import install_adapters
from .._interpreter import (
    Claim,
    Handler,
    Lane,
    batch,
    batch_now,
    beneath_handlers,
    compiled_as,
    defer,
    every_branch,
    may_defer,
    needs_own_rule,
    refuse_inside,
    survey_equation,
    survey_jaxpr,
    trace_lane,
    transform,
)
from .._jax import Aval, Jaxpr, Params
from .._program import FLAGS
from .filters import Replay
from .primitives import SCOPED, echo_p, sow_effect, sow_p
from .site import Sown
from .tags import Gate, gate

REHEARSAL = "rehearsal"


def install_hooks() -> None:
    _install_once()
    _jax.define_sparsify(sow_p, _sow_sparse)
    _jax.define_jet(sow_p, _sow_jet)
    install_adapters(_rehearsed)


def _rehearsed(f: Callable[..., Any]) -> Callable[..., Any]:
    """For code that a framework runs only to learn about it: it holds no sites of any kind."""

    @functools.wraps(f)
    def rehearse(*args: Any, **kwargs: Any) -> Any:
        if not gate.value.read:
            return f(*args, **kwargs)
        with gate(Gate(state=gate.value.state)), _jax.marked(REHEARSAL):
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


@_jax.once
def _install_once() -> None:
    _jax.hook_batcher(primitives.cond_p, _batch_cond)
    _jax.hook_batcher(primitives.while_p, _batch_while)
    _jax.hook_batched_shard_map(_is_deferring, _batch_shard_map)
    _jax.hook_bind(primitives.custom_jvp_call_p, _keep_gate_open)
    _jax.hook_bind(primitives.custom_jvp_call_p, _jax.name_defjvps)  # It runs first.
    _jax.hook_bind(primitives.custom_vjp_call_p, _keep_gate_open)
    _jax.hook_bind(_jax.hi_primitive_p, _refuse_flagged)
    _jax.hook_bind(_jax.custom_vmap_p, _refuse_custom_vmap)
    _jax.hook_checkify(primitives.while_p, _refuse_checked_condition)
    _jax.hook_split_while(sow_effect, lambda jaxpr: transform(jaxpr, Replay()), _is_editable)
    _jax.keep_inside_scans(sow_effect)
    _jax.hook_inlining()
    _jax.mark_checkify()
    _jax.hook_trace_state(beneath_handlers)
    _jax.hook_dispatch(compiled_as)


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
    return gate.value.is_open and may_defer()


def _must_defer(params: Params) -> bool:
    jaxprs = list(jaxprs_in_params(params))
    if any(sow_effect in jaxpr.effects for jaxpr in jaxprs):
        return may_defer()
    return _is_deferring() and any(survey_jaxpr(jaxpr, _Find()) for jaxpr in jaxprs)


def _batch_cond(original: Any, axis_data: Any, args: Any, dims: Any, **params: Any) -> Any:
    """With a batched index, JAX would run every branch on every lane."""
    if dims[0] is not None and _must_defer(params):
        bind = functools.partial(primitives.cond_p.bind, **params)
        return defer(bind, axis_data, args, dims)
    if dims[0] is not None and needs_own_rule(axis_data, args, dims, **params):
        return batch(functools.partial(every_branch, **params), axis_data, args, dims)
    return original(axis_data, args, dims, **params)


def _batch_while(original: Any, axis_data: Any, args: Any, dims: Any, **params: Any) -> Any:
    """With a batched condition, JAX would run the body on lanes that have finished."""
    bind = functools.partial(primitives.while_p.bind, **params)
    if _must_defer(params):
        lane = Lane(**_jax.vmap_axis(axis_data))
        batched, _ = batch_now(trace_lane(bind, lane, args, dims), lane, dims)
        (loop,) = (eqn for eqn in batched.eqns if eqn.primitive is primitives.while_p)
        if loop.params["cond_jaxpr"].out_avals[0].ndim > params["cond_jaxpr"].out_avals[0].ndim:
            return defer(bind, axis_data, args, dims)
    return original(axis_data, args, dims, **params)


def _batch_shard_map(jaxpr: Jaxpr, axis_data: Any, args: Any, dims: Any) -> Any:
    """JAX would move the `vmap` inside the `shard_map`, and so swap their axes."""
    rule = defer if _must_defer({"jaxpr": jaxpr}) else batch
    return rule(functools.partial(_jax.evaluate, jaxpr), axis_data, args, dims)


def _refuse_flagged(params: Params) -> Params:
    """Some high-level primitives have no rule, and a derivative would rewrite them unseen."""
    if gate.value.is_open and _jax.hi_primitive_kind(params) in FLAGS:
        survey_equation(_Find(), _jax.hi_primitive_p, params, ())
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
    if not gate.value.is_open or _jax.is_jax_function(fun, rules[0]):
        return params
    then = gate.value.union(Gate(in_rule=frozenset([True] * (len(rules) == 1))))
    rules = [_jax.run_through(rule, _with_gate, then) for rule in rules]
    return dict(params, subfuns=(fun, *rules))


def _with_gate(then: Gate, f: Callable[..., Any], *args: Any) -> Any:
    with gate(gate.value.union(then)):
        return f(*args)
