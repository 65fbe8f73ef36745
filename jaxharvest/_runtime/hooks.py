"""The hooks that every harvest installs.

JAX applies a `vmap` or a derivative inside a harvest before the harvest sees the program. These
hooks keep it from losing, repeating or merging sites. Code that holds no site gets JAX's own rules.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive, jaxprs_in_params, primitives
from jax.interpreters import ad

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
    partial_jvp,
    refuse_inside,
    survey_equation,
    survey_jaxpr,
    trace_lane,
    transform,
)
from .._jax import Aval, Hook, Jaxpr, NeededBy, Params
from .._program import FLAGS, LinearSolve
from . import hook_checks as checks
from .filters import Replay
from .primitives import SCOPED, echo_p, sow_effect, sow_p
from .site import Sown
from .tags import Gate, gate

REHEARSAL = "rehearsal"
_SOLVE = "`custom_linear_solve`"


def install_hooks() -> None:
    """Installs what is not installed yet, also for libraries that were imported since."""
    _jax.install(*HOOKS, _jax.CONVERSIONS)
    _jax.define_sparsify(sow_p, _sow_sparse)
    _jax.define_jet(sow_p, _sow_jet)
    install_adapters(_rehearsed)


def _rehearsed(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` without sites, for a run that a framework makes only to learn about `f`."""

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


@dataclasses.dataclass(frozen=True)
class _Find(Handler):
    """Surveys the sows and echoes in a jaxpr, and the custom rules that may hold some."""

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive is sow_p or primitive is echo_p:
            return Claim(params["sown"].editable, params["sown"])
        return Claim(True, params[SCOPED[primitive]]) if primitive in SCOPED else None


def _is_editable(params: Params) -> bool:
    return any(True in survey_jaxpr(jaxpr, _Find()) for jaxpr in jaxprs_in_params(params))


def _site_in(*jaxprs: Jaxpr) -> Any:
    """The first site or variable that they hold, if there is one."""
    surveys = (survey_jaxpr(jaxpr, _Find()) for jaxpr in jaxprs if sow_effect in jaxpr.effects)
    return next((use.info for s in surveys for tally in s.values() for use in tally.uses), None)


def _sites_under(transformation: str, loop: Primitive) -> Callable[[Primitive, Params], Any]:
    """Finds the sites in `loop`, or in a `cond`, under a transformation. For `Hook.needed_by`."""

    def needed_by(primitive: Primitive, params: Params) -> Any:
        is_under = primitive is loop and _jax.is_under(transformation)
        return is_under and _site_in(*jaxprs_in_params(params))

    return needed_by


# vmap


def _is_deferring() -> bool:
    return gate.value.is_open and may_defer()


def _must_defer(params: Params) -> bool:
    jaxprs = list(jaxprs_in_params(params))
    if any(sow_effect in jaxpr.effects for jaxpr in jaxprs):
        return may_defer()
    return _is_deferring() and any(survey_jaxpr(jaxpr, _Find()) for jaxpr in jaxprs)


def _batch_cond(axis_data: Any, args: Any, dims: Any, **params: Any) -> Any:
    """With a batched index, JAX would run every branch on every lane."""
    if dims[0] is None:
        return None
    if _must_defer(params):
        return defer(functools.partial(primitives.cond_p.bind, **params), axis_data, args, dims)
    is_harvested = gate.value.is_open or _jax.is_marked(_jax.OUR_COND)
    if is_harvested and needs_own_rule(axis_data, args, dims, **params):
        return batch(functools.partial(every_branch, **params), axis_data, args, dims)
    return None


def _batch_while(axis_data: Any, args: Any, dims: Any, **params: Any) -> Any:
    """With a batched condition, JAX would run the body on lanes that have finished."""
    bind = functools.partial(primitives.while_p.bind, **params)
    if _must_defer(params):
        lane = Lane(**_jax.vmap_axis(axis_data))
        batched, _ = batch_now(trace_lane(bind, lane, args, dims), lane, dims)
        (loop,) = (eqn for eqn in batched.eqns if eqn.primitive is primitives.while_p)
        if loop.params["cond_jaxpr"].out_avals[0].ndim > params["cond_jaxpr"].out_avals[0].ndim:
            return defer(bind, axis_data, args, dims)
    return None


def _batch_shard_map(jaxpr: Jaxpr, axis_data: Any, args: Any, dims: Any) -> Any:
    """JAX would move the `vmap` inside the `shard_map`, and so swap their axes."""
    rule = defer if _must_defer({"jaxpr": jaxpr}) else batch
    return rule(functools.partial(_jax.evaluate, jaxpr), axis_data, args, dims)


def _is_batching_shard_map(primitive: Primitive, params: Params) -> bool:
    return primitive.name == "shard_map" and _is_deferring() and _jax.is_under("vmap")


# Derivatives


def _is_hoisted_from(primitive: Primitive, params: Params) -> Any:
    if primitive is not primitives.scan_p or not _jax.is_under("jvp"):
        return False
    return _site_in(params["jaxpr"]) or _jax.keeping_scopes.value


def _solve_jvp(original: Any, xs: Any, dots: Any, **params: Any) -> Any:
    """JAX would run the solver's sites again for the tangent, and those of `matvec` besides."""
    jaxprs = list(_jax.jaxprs_in(params))
    if not _site_in(*jaxprs):
        return original(xs, dots, **params)
    for tally in (t for jaxpr in jaxprs for t in survey_jaxpr(jaxpr, _Find()).values()):
        if variables := tuple(use for use in tally.uses if not isinstance(use.info, Sown)):
            refuse_inside({None: tally._replace(uses=variables)}, "a differentiated " + _SOLVE)
    replayed = LinearSolve.mapped(params, lambda jaxpr: transform(jaxpr, Replay()))
    outs = lax.linear_solve_p.bind(*xs, **params)
    return outs, _tangent_of_solve(replayed, xs, dots, outs)


def _tangent_of_solve(params: Params, xs: Any, dots: Any, outs: list[Any]) -> list[Any]:
    """If `A x = b`, then `A dx = db - dA x`. A solver's further results have no tangent."""
    counts, matvec = params["const_lengths"], params["jaxprs"].matvec
    consts, size = list(xs[: sum(counts)]), len(matvec.out_avals)
    moving = [None if type(dot) is ad.Zero else dot for dot in dots[: counts.matvec]]
    sides = list(map(ad.instantiate_zeros, dots[sum(counts) :]))
    if any(dot is not None for dot in moving):
        product = functools.partial(_jax.evaluate, matvec)
        operands = [*consts[: counts.matvec], *outs[:size]]
        _, changes = partial_jvp(product, operands, [*moving, *[None] * size])
        sides = list(map(operator.sub, sides, changes))
    zeros = [ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs]
    if all(type(dot) is ad.Zero for dot in (*dots[: counts.matvec], *dots[sum(counts) :])):
        return zeros
    return [*lax.linear_solve_p.bind(*consts, *sides, **params)[:size], *zeros[size:]]


def _solve_transpose(original: Any, *args: Any, **params: Any) -> Any:
    """The transposed solve would run in the place of the one that holds the sites."""
    if sow_effect in (solve := params["jaxprs"].solve).effects:
        refuse_inside(survey_jaxpr(solve, _Find()), "a transposed " + _SOLVE)
    return original(*args, **params)


def _has_users_rule(params: Params) -> bool:
    return gate.value.is_open and not _jax.is_jax_function(*params["subfuns"][:2])


def _keep_gate_open(params: Params) -> Params:
    """JAX traces a rule when it is first needed, maybe after the harvest, and caches that trace.

    The rule would then lose its sites for good. So it remembers which tags are open now.
    """
    params = _jax.name_defjvps(params)
    if not _has_users_rule(params):
        return params
    fun, *rules = params["subfuns"]
    then = gate.value.union(Gate(in_rule=frozenset([True] * (len(rules) == 1))))
    return dict(params, subfuns=(fun, *(_jax.run_through(r, _with_gate, then) for r in rules)))


def _with_gate(then: Gate, f: Callable[..., Any], *args: Any) -> Any:
    with gate(gate.value.union(then)):
        return f(*args)


# Constructs that have no rule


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


def _refusal(subject: str, refused: Primitive, refuse: Any, check: Callable[[], bool]) -> Hook:
    """A hook that only refuses programs. If its patch fails, `needed_by` does the refusing."""

    def needed_by(primitive: Primitive, params: Params) -> bool:
        if primitive is refused:
            refuse(params)
        return False

    return Hook(subject, lambda: [_jax.patch_params(refused, refuse)], check, needed_by)


_CUSTOM_CALLS = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)

# Without it, each operation of an un-jitted harvest goes through Python.
DISPATCH = Hook(
    "the dispatch of `jit`",
    lambda: [_jax.patch_dispatch(compiled_as)],
    checks.dispatch,
    NeededBy.NOTHING,
)
HOOKS = (
    Hook(
        "`vmap` of `cond`",
        lambda: [_jax.patch_batcher(primitives.cond_p, _batch_cond)],
        checks.batched_cond,
        _sites_under("vmap", primitives.cond_p),
    ),
    Hook(
        "`vmap` of `while_loop`",
        lambda: [_jax.patch_batcher(primitives.while_p, _batch_while)],
        checks.batched_while,
        _sites_under("vmap", primitives.while_p),
    ),
    Hook(
        "`vmap` of `shard_map`",
        lambda: [_jax.patch_batched_shard_map(_is_deferring, _batch_shard_map)],
        checks.batched_shard_map,
        _is_batching_shard_map,
    ),
    Hook(
        "derivatives of `while_loop`",
        lambda: _jax.patch_split_while(sow_effect, lambda j: transform(j, Replay()), _is_editable),
        checks.split_while,
        _sites_under("jvp", primitives.while_p),
    ),
    Hook(
        "derivatives of `scan`",
        lambda: _jax.patch_scan_hoisting(sow_effect),
        checks.scan_hoisting,
        _is_hoisted_from,
    ),
    Hook(
        "derivatives of `custom_linear_solve`",
        lambda: [
            _jax.Monkeypatch.around(ad.primitive_transposes, lax.linear_solve_p, _solve_transpose),
            _jax.Monkeypatch.around(ad.primitive_jvps, lax.linear_solve_p, _solve_jvp),
        ],
        checks.linear_solve,
        lambda p, params: p is lax.linear_solve_p and _site_in(*_jax.jaxprs_in(params)),
    ),
    Hook(
        "the tracing of custom rules",
        lambda: [_jax.patch_params(primitive, _keep_gate_open) for primitive in _CUSTOM_CALLS],
        checks.custom_rules,
        lambda p, params: p in _CUSTOM_CALLS and _has_users_rule(_jax.name_defjvps(params)),
    ),
    Hook(
        "`checkify` of `while_loop`",
        lambda: [_jax.patch_checkify_rule(primitives.while_p, _refuse_checked_condition)],
        checks.checked_condition,
        _sites_under("checkify", primitives.while_p),
    ),
    _refusal("`custom_vmap`", _jax.custom_vmap_p, _refuse_custom_vmap, checks.custom_vmap),
    _refusal("high-level primitives", _jax.hi_primitive_p, _refuse_flagged, checks.hi_primitives),
    # Without it, Flax takes a harvest for a trace with tracers, and refuses every update.
    Hook(
        "`get_opaque_trace_state`",
        lambda: [_jax.patch_trace_state(beneath_handlers)],
        checks.trace_state,
        NeededBy.NOTHING,
    ),
    DISPATCH,
)
