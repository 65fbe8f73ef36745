"""Patches that keep JAX's derivatives of loops from repeating or dropping an effect.

To differentiate in reverse, JAX splits a loop by partial evaluation into what can run now and what
waits for the tangents. That split ignores effects.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax._src import effects, util
from jax._src.interpreters import partial_eval as pe
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Primitive, Var, primitives
from jax.interpreters.partial_eval import custom_partial_eval_rules as split_rules
from jax.interpreters.partial_eval import partial_eval_jaxpr_custom_rules as remat_rules

from .._base import Setting
from .hooks import Monkeypatch
from .jaxprs import (
    Jaxpr,
    Params,
    jaxprs_in,
    new_eqn,
    parts,
    prune,
    split_by_unknowns,
    trace,
    weak_cache,
)
from .name_stacks import keeping_scopes
from .versions import private


def patch_split_while(
    effect: Any, replay: Callable[[Jaxpr], Jaxpr], save: Callable[[Params], bool]
) -> list[Monkeypatch]:
    """Passes the bodies of the copy that JAX makes of a `while` with this effect through `replay`.

    JAX cannot store the steps of a loop of unknown length, so it runs the whole loop again for the
    tangents, or under remat. A loop for which `save(params)` holds keeps its results under remat.
    """
    while_p = primitives.while_p

    def replayed(params: Params) -> Params:
        return dict(params, **{name: replay(params[name]) for name in ("cond_jaxpr", "body_jaxpr")})

    def holds_effect(params: Params) -> bool:
        return any(effect in jaxpr.effects for jaxpr in jaxprs_in(params))

    class ReplayingTrace:
        """JAX's rule uses its trace only to stage the copy."""

        def __init__(self, trace: Any) -> None:
            self.trace = trace

        def default_process_primitive(self, primitive: Any, tracers: Any, params: Params) -> Any:
            return self.trace.default_process_primitive(primitive, tracers, replayed(params))

    def split(original: Any, trace: Any, *tracers: Any, **params: Any) -> Any:
        copies = holds_effect(params) and not all(t.is_known() for t in tracers)
        return original(ReplayingTrace(trace) if copies else trace, *tracers, **params)

    def remat(original: Any, saveable: Any, unknown: Sequence[bool], present: Any, eqn: Any) -> Any:
        if not holds_effect(eqn.params):
            return original(saveable, unknown, present, eqn)
        if not any(unknown) and save(eqn.params):
            return eqn, None, [False] * len(eqn.outvars), [False] * len(eqn.outvars), []
        copy = new_eqn(eqn, while_p, eqn.invars, eqn.outvars, **replayed(eqn.params))
        # JAX's rule asserts that a step saves nothing, but it saves the result of each effect.
        known, unknown_out = _known_part(eqn, unknown)
        pairs = zip(eqn.invars, present, strict=True)
        needed = [x for x, is_present in pairs if type(x) is Var and not is_present]
        return known, copy, unknown_out, [True] * len(eqn.outvars), needed

    return [
        Monkeypatch.around(split_rules, while_p, split),
        Monkeypatch.around(remat_rules, while_p, remat),
    ]


def _known_part(eqn: Any, unknown: Sequence[bool]) -> tuple[Any, list[bool]]:
    """The equation that computes what is known, and which results are not."""
    if not any(unknown):
        return eqn, [False] * len(eqn.outvars)
    whole = trace(functools.partial(eqn.primitive.bind, **eqn.params), [v.aval for v in eqn.invars])
    known, _, unknown_out, _ = split_by_unknowns(whole, unknown, False)
    invars, _ = util.partition_list(unknown, eqn.invars)
    outvars, _ = util.partition_list(unknown_out, eqn.outvars)
    known = prune(known, [i < len(outvars) for i in range(len(known.out_avals))])
    return new_eqn(eqn, primitives.closed_call_p, invars, outvars, call_jaxpr=known), unknown_out


def patch_scan_hoisting(effect: Any) -> list[Monkeypatch]:
    """Stops differentiation from hoisting equations with this effect out of a `scan`.

    JAX would run one that is the same at each step once in all, or drop it if its results are
    unused. Hoisting would also take equations out of the scopes that `tap` looks for.
    """
    loops = private("lax.control_flow.loops")
    if not hasattr(loops, "_scan_known_hoisting"):  # JAX 0.12.2 no longer hoists.
        return []
    is_in_remat_rule = contextvars.ContextVar("is_in_remat_rule", default=False)

    def hoist(original: Any, jaxpr: Jaxpr, *args: Any) -> Any:
        return original(_pinned(jaxpr, effect), *args)

    def remat(original: Any, *args: Any) -> Any:
        # This rule hoists in line, by its only call of `partial_eval_jaxpr_nounits`.
        with Setting(is_in_remat_rule, True):
            return original(*args)

    def split(original: Any, jaxpr: Jaxpr, *args: Any, **kwargs: Any) -> Any:
        jaxpr = _pinned(jaxpr, effect) if is_in_remat_rule.get() else jaxpr
        return original(jaxpr, *args, **kwargs)

    return [
        Monkeypatch.around(loops, "_scan_known_hoisting", hoist),
        Monkeypatch.around(remat_rules, primitives.scan_p, remat),
        Monkeypatch.around(pe, "partial_eval_jaxpr_nounits", split),
    ]


def _pinned(jaxpr: Jaxpr, effect: Any) -> Jaxpr:
    if keeping_scopes.value and parts(jaxpr)[0].eqns:
        return _pin_equations(jaxpr, None)
    return _pin_equations(jaxpr, effect) if effect in jaxpr.effects else jaxpr


@weak_cache
def _pin_equations(jaxpr: Jaxpr, effect: Any) -> Jaxpr:
    """Wraps the equations with the effect, or all if it is None, so that they stay in the loop."""

    def pin(eqn: Any) -> Any:
        if effect and effect not in eqn.effects:
            return eqn
        if effect and eqn.primitive is primitives.jit_p:  # Its other equations may be hoisted.
            return eqn.replace(params=dict(eqn.params, jaxpr=_pinned(eqn.params["jaxpr"], effect)))
        return eqn.replace(primitive=_pin_p, params={"eqn": eqn})

    open_jaxpr, consts = parts(jaxpr)
    start = open_jaxpr.eqns[0].replace(
        primitive=_pin_p, params={"eqn": None}, invars=[], outvars=[]
    )
    return ClosedJaxpr(open_jaxpr.replace(eqns=[start, *map(pin, open_jaxpr.eqns)]), consts)


class _ReadOnce(list[Any]):
    """A trace's effect handles. JAX keeps them past their use, which `checking_leaks` reports."""

    def __iter__(self) -> Iterator[Any]:
        handles, self[:] = self[:], []
        return iter(handles)


def _stage_pinned(trace: Any, *tracers: Any, eqn: Any) -> list[Any]:
    """Stages the original equation, even if all its inputs are known."""
    if eqn is None:
        trace.effect_handles = _ReadOnce(trace.effect_handles)
        return []
    ins = [trace.instantiate_const(t) for t in tracers]
    outs = [pe.JaxprTracer(trace, pe.PartialVal.unknown(v.aval), None) for v in eqn.outvars]
    effs = {
        e.replace(eqn.invars.index(e.input)) if isinstance(e, effects.JaxprInputEffect) else e
        for e in eqn.effects
    }
    source = source_info_util.current().replace(name_stack=eqn.source_info.name_stack)
    recipe = pe.new_eqn_recipe(trace, ins, outs, eqn.primitive, eqn.params, effs, source)
    for out in outs:
        out.recipe = recipe
    trace.effect_handles.append(pe.EffectHandle(ins, recipe))
    return outs


_pin_p = Primitive("pin")
_pin_p.multiple_results = True
split_rules[_pin_p] = _stage_pinned
