"""`abridged_call`, a call with a shorter body for when only its last results are used.

While a function is traced, nobody knows yet whether the results of a loop will be used. JAX's dead
code elimination knows, so it chooses the body. To everything else this is a call of the whole one.

    out, reaps = abridged_call[jaxpr={24 steps}, short={3 steps}] x

A derivative is taken of both bodies, and `choice` then leaves the same decision open. Neither
body may have an effect, which would keep both.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, set_current_trace
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from ... import _jax
from ..._jax import Jaxpr, Params
from ..._program import CustomCall, HiCall, as_call, higher_order, inner_jaxprs
from ..claims import Lane
from ..deferred import vmap
from ..derivatives import Flat, chosen, filled
from ..trace import sees_primitives


def abridged_call(whole: Flat, short: Flat, args: Sequence[Any]) -> Sequence[Any]:
    """Returns `whole(*args)`, whose last results are `short(*args)`."""
    avals = [jax.typeof(x) for x in args]
    traced = _jax.trace(whole, avals)
    if not _jax.is_pure(traced):
        return _jax.evaluate(traced, *args)
    (first, ours), (second, theirs) = map(_jax.hoist_consts, (traced, _jax.trace(short, avals)))
    args, shared = [*ours, *theirs, *args], len(ours) + len(theirs)

    def body(jaxpr: Jaxpr, consts: slice) -> Jaxpr:
        def run(*xs: Any) -> list[Any]:
            return _jax.evaluate(jaxpr, *xs[consts], *xs[shared:])

        return _jax.trace(run, [jax.typeof(x) for x in args]) if shared else _jax.close(jaxpr)

    bodies = dict(jaxpr=body(first, slice(len(ours))), short=body(second, slice(len(ours), shared)))
    _jax.define_sparsify(abridged_call_p, _sparsify)
    return abridged_call_p.bind(*args, **bodies)


class _AbridgedCall(Primitive):
    """Has no derivative rules, so that JAX applies its best ones to the equations of the bodies."""

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Params, /) -> Any:
        with set_current_trace(trace):
            if _jax.is_under_foreign_trace():
                return _jax.evaluate(params["jaxpr"], *args)
            if _jax.differentiates(trace, args):
                return _differentiated(*args, **params)
        return super().bind_with_trace(trace, args, avals, params)


def _run(*args: Any, jaxpr: Jaxpr, short: Jaxpr) -> list[Any]:
    return _jax.evaluate(jaxpr if _others(jaxpr, short) else short, *args)


def _others(jaxpr: Jaxpr, short: Jaxpr) -> int:
    """How many results only the whole body has."""
    return len(jaxpr.out_avals) - len(short.out_avals)


def _differentiated(*args: Any, jaxpr: Jaxpr, short: Jaxpr) -> Sequence[Any]:
    others = _others(jaxpr, short)
    # A handler or `tap` would see both bodies, and a custom rule may have effects.
    is_observed = sees_primitives.value or _jax.keeping_scopes.value or _has_custom_rules(jaxpr)
    if is_observed or (others and not _jax.is_staged()):
        return _jax.evaluate(jaxpr, *args)
    if not others:
        return _jax.evaluate(short, *args)
    return _choose(_jax.evaluate(jaxpr, *args), _jax.evaluate(short, *args))


@_jax.weak_cache(maxsize=None, trace_context_in_key=False)
def _has_custom_rules(jaxpr: Jaxpr) -> bool:
    def has_rule(eqn: Any) -> bool:
        if isinstance(how := higher_order(eqn.primitive), CustomCall):
            return not how.is_jax_function(eqn.params)
        if isinstance(how, HiCall):
            return _jax.hi_primitive_kind(eqn.params) is not None
        return any(map(_has_custom_rules, inner_jaxprs(eqn)))

    return any(map(has_rule, _jax.parts(jaxpr)[0].eqns))


def _batch(axis_data: Any, args: Sequence[Any], dims: Any, *, jaxpr: Jaxpr, short: Jaxpr) -> Any:
    lane, others = Lane(**_jax.vmap_axis(axis_data)), _others(jaxpr, short)
    axes, short_axes = (list(_jax.batch_jaxpr(body, lane, dims)[1]) for body in (jaxpr, short))
    axes[others:] = [b if a is None else a for a, b in zip(axes[others:], short_axes, strict=True)]

    def batched(body: Jaxpr, out_axes: list[Any]) -> Callable[..., Any]:
        return vmap(functools.partial(_jax.evaluate, body), lane, tuple(dims), out_axes)

    return abridged_call(batched(jaxpr, axes), batched(short, axes[others:]), args), axes


def _dce(used: list[bool], *rest: Any) -> Any:
    *live, eqn = rest  # JAX 0.10 passes only the equation.
    body, others = eqn.params["jaxpr"], _others(**eqn.params)
    if not any(used[:others]):
        body, used = eqn.params["short"], used[others:]
        eqn = eqn.replace(outvars=eqn.outvars[others:])
    call = as_call(eqn, body)
    rule: Any = pe.dce_rules[call.primitive]
    return rule(used, *live, call)


def _sparsify(*args: Any, jaxpr: Jaxpr, short: Jaxpr) -> Any:
    from jax.experimental import sparse

    return sparse.sparsify(functools.partial(_jax.evaluate, jaxpr))(*args)


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> Any:
    """`jax.linear_transpose` has to split the body into what is linear and what is not."""
    if all(tracer.is_known() for tracer in tracers):
        return trace.default_process_primitive(abridged_call_p, tracers, params)
    with set_current_trace(trace):
        return _jax.evaluate(params["jaxpr"], *tracers)


abridged_call_p = _AbridgedCall("abridged_call")
_jax.define_by(abridged_call_p, _run)
_jax.define_checkify(abridged_call_p, _jax.call_rule)
abridged_call_p.def_effectful_abstract_eval(
    lambda *_, jaxpr, short: (jaxpr.out_avals, _jax.effects_of(jaxpr))
)
abridged_call_p.to_lojax = _run  # type: ignore[method-assign]
batching.fancy_primitive_batchers[abridged_call_p] = _batch
pe.custom_partial_eval_rules[abridged_call_p] = _partial_eval
pe.dce_rules[abridged_call_p] = _dce


# choice_p: (*results of the whole body, *results of the short one) -> results of the whole body

choice_p = Primitive("choice")


def _choose(whole: Sequence[Any], short: Sequence[Any], waits: bool = False) -> Sequence[Any]:
    """JAX prunes a JVP rule as if all results were used. A choice that `waits` survives that."""
    return choice_p.bind(*whole, *short, count=len(whole), waits=waits)


def _choice_jvp(xs: Sequence[Any], dots: Sequence[Any], *, count: int, waits: bool) -> Any:
    """Tangents from the whole body use `true`, so that the values then come from it as well."""
    true, *outs = _choose([np.True_, *xs[:count]], xs[count:], waits)
    moving = [type(dot) is not ad.Zero for dot in dots[:count]]
    whole = [jnp.where(true, dot, jnp.zeros_like(dot)) for dot in chosen(moving, dots[:count])]
    short = map(ad.instantiate_zeros, chosen(moving[2 * count - len(xs) :], dots[count:]))
    return outs, filled(moving, _choose(whole, list(short), waits=True), dots[:count])


def _choice_transpose(cts: Sequence[Any], *xs: Any, count: int, waits: bool) -> list[Any]:
    others = 2 * count - len(xs)
    if all(type(ct) is ad.Zero for ct in cts[:others]):
        cts = [*[None] * count, *cts[others:]]
    pairs = itertools.zip_longest(xs, cts)
    return [ct if ad.is_undefined_primal(x) else None for x, ct in pairs]


def _choice_batch(axis_data: Any, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    count = params["count"]
    args, dims, lane = list(args), list(dims), Lane(**_jax.vmap_axis(axis_data))
    for i, j in enumerate(range(count, len(args)), 2 * count - len(args)):
        if dims[i] != dims[j]:
            args[i], args[j] = vmap(lambda *xs: xs, lane, (dims[i], dims[j]), 0)(args[i], args[j])
            dims[i] = 0
    return choice_p.bind(*args, **params), dims[:count]


def _choice_dce(used: list[bool], *rest: Any) -> Any:
    *live, eqn = rest
    if eqn.params["waits"] and all(used):
        return [True] * len(eqn.invars), eqn.replace(params=dict(eqn.params, waits=False))
    avals, count = [v.aval for v in eqn.invars], eqn.params["count"]
    whole, short = (
        _jax.trace(lambda *xs, s=s: xs[s], avals) for s in (slice(count), slice(count, None))
    )
    return _dce(used, *live, eqn.replace(params=dict(jaxpr=whole, short=short)))


_jax.define_by(choice_p, lambda *xs, count, waits: xs[:count])
choice_p.def_abstract_eval(lambda *avals, count, waits: avals[:count])
ad.primitive_jvps[choice_p] = _choice_jvp
ad.primitive_transposes[choice_p] = _choice_transpose
batching.fancy_primitive_batchers[choice_p] = _choice_batch
pe.dce_rules[choice_p] = _choice_dce
