"""Keeps 64 bits in the host's arithmetic that JAX repeats after a plant.

A twin has 32 bits, so each step also hands its full result to the steps that read it. That is added
once the sites are found, or it would pass for a value that leaves a scope.

    u = host[add] t d          u bits = host[add] t d
    v = sow u                  v = sow u
    w = host[sub] v s          w = host[sub] v s bits
"""

import dataclasses
from typing import Any

from jax.extend.core import Var

from .. import _jax
from .._host import hiding_digits, host_p, needs_64_bits
from .._jax import Jaxpr
from .._program import bodies_of, higher_order, key_of, with_equations
from .._runtime import Rounding, sow_p


def with_digits(jaxpr: Jaxpr, is_outermost: bool) -> Jaxpr:
    """Marks the sows whose values the host goes on with. The outermost `tap` joins the steps."""
    inner, _ = _jax.parts(jaxpr)
    eqns = list(inner.eqns)
    makers: dict[Any, int] = {}  # The step behind a variable, through any sows.
    sows: dict[Any, list[int]] = {}  # Those sows.
    wholes = {e.outvars[0]: e.params["step"].whole for e in eqns if e.primitive is host_p}
    for i, eqn in enumerate(inner.eqns):
        if eqn.primitive is sow_p:
            for old, new in zip(map(key_of, eqn.invars), eqn.outvars, strict=False):
                sows[new] = [*sows.get(old, ()), i]
                makers.update({new: makers[old]} if old in makers else {})
                if (whole := wholes.get(old)) is not None:
                    wholes[new], eqns[i] = whole, _marked(eqns[i], whole, Rounding.UNUSED)
        elif eqn.primitive is host_p and (wide := eqn.params["step"].wide):
            for place, (atom, value) in enumerate(zip(eqn.invars, wide.operands, strict=False)):
                if value is None:
                    continue
                for j in sows.get(key_of(atom), ()):
                    eqns[j] = _marked(eqns[j], value, Rounding.HARMLESS)
                if is_outermost and (j := makers.get(key_of(atom), -1)) >= 0:
                    eqns[j] = _giving_bits(eqns[j])
                    eqns[i] = _taking_bits(eqns[i], place, eqns[j].outvars[1])
            if wide.has_bits:
                makers[eqn.outvars[0]] = i
        elif any(True for _ in _jax.jaxprs_in(eqn.params)):
            eqns[i] = _in_bodies(eqn, is_outermost)
    is_same = all(new is old for new, old in zip(eqns, inner.eqns, strict=True))
    return jaxpr if is_same else with_equations(jaxpr, eqns, inner.outvars)


def _in_bodies(eqn: Any, is_outermost: bool) -> Any:
    bodies = [body.jaxpr for body in bodies_of(eqn)]
    edited = [with_digits(body, is_outermost) for body in bodies]
    how = higher_order(eqn.primitive)
    is_same = all(new is old for new, old in zip(edited, bodies, strict=True))
    return eqn if is_same or how is None else how.with_bodies(eqn, edited)


def _marked(eqn: Any, value: Any, least: Rounding) -> Any:
    sown = eqn.params["sown"]
    rounding = Rounding.KEPT_BESIDE if needs_64_bits(value) else least
    hiding = b"" if least is Rounding.UNUSED else hiding_digits(value)
    sown = sown.but(rounding=max(rounding, sown.rounding), hiding=sown.hiding + hiding)
    return eqn.replace(params=dict(sown=sown))


def _giving_bits(eqn: Any) -> Any:
    if (step := eqn.params["step"]).gives_bits:
        return eqn
    step = dataclasses.replace(step, gives_bits=True)
    return eqn.replace(params=dict(step=step), outvars=[*eqn.outvars, Var(step.avals[1])])


def _taking_bits(eqn: Any, place: int, bits: Any) -> Any:
    step = eqn.params["step"]
    step = dataclasses.replace(step, takes_bits=(*step.takes_bits, place))
    return eqn.replace(params=dict(step=step), invars=[*eqn.invars, bits])
