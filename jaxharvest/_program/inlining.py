"""Flattens a program for passes that need only its values, and not its derivatives."""

import functools
from collections.abc import Sequence
from typing import Any

from .. import _jax
from .._jax import Jaxpr
from .evaluation import Environment, bind, source_of
from .registry import (
    Checkpoint,
    CustomCall,
    Expansion,
    Jit,
    PlainCall,
    Scan,
    bodies_of,
    called_jaxpr,
    has_custom_rule,
    higher_order,
)
from .scanning import bind_scan, scan_operands


def inline(jaxpr: Jaxpr, differentiable: bool = False) -> Jaxpr:
    """A closed jaxpr with the same results, whose calls are replaced by their bodies.

    So are those in its scans. Checkpoints are lost. Unless it must stay `differentiable`, so are
    custom derivatives and `stop_gradient`.
    """
    avals = [var.aval for var in _jax.parts(jaxpr)[0].invars]
    return _jax.trace(functools.partial(_run, jaxpr, differentiable), avals, jaxpr)


def _run(jaxpr: Jaxpr, differentiable: bool, *args: Any) -> Sequence[Any]:
    env, (jaxpr, _) = Environment.of(jaxpr, args), _jax.parts(jaxpr)
    for eqn in jaxpr.eqns:
        how, operands = higher_order(eqn.primitive), env.read(eqn.invars)
        with source_of(eqn), eqn.ctx.manager:
            if eqn.primitive.name == "stop_gradient" and not differentiable:
                outs: Sequence[Any] = operands
            elif _only_groups(eqn) and not (differentiable and has_custom_rule(eqn.primitive)):
                outs = _run(called_jaxpr(eqn), differentiable, *operands)
            elif isinstance(how, Scan):
                body = inline(bodies_of(eqn)[0].jaxpr, differentiable)
                outs = bind_scan(eqn.params, body, *scan_operands(eqn.params, operands))
            else:
                outs = bind(eqn.primitive, eqn.params, operands)
        env.write(eqn.outvars, outs)
    return env.read(jaxpr.outvars)


def _only_groups(eqn: Any) -> bool:
    """Whether an equation computes what its body does, in the same place."""
    how = higher_order(eqn.primitive)
    if isinstance(how, Jit):
        return not _jax.places_arrays(eqn.params)
    return isinstance(how, PlainCall | Checkpoint | CustomCall | Expansion)
