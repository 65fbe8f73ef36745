"""Finds the variables of a model whose values are known while it is traced."""

from typing import Any

import jax
import numpy as np

from ..._program import Environment
from .knowledge import Knowledge, Level, Var, operands_of

SPREADING = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "copy", "stage"}


def spread_from(known: Knowledge, var: Var) -> tuple[Var, list[Any]]:
    """What a variable is a broadcast, a reshape or a cast of, and the equations between."""
    eqns: list[Any] = []
    while var not in known.given and (eqn := known.producers[var]).primitive.name in SPREADING:
        source, is_cast = eqn.invars[0], eqn.primitive.name == "convert_element_type"
        if is_cast and source.aval.dtype not in (bool, var.aval.dtype):
            break
        var, eqns = source, [eqn, *eqns]
    return var, eqns


def is_constant(known: Knowledge, var: Var) -> bool:
    if known.levels[var] is not Level.ARGUMENTS:
        return False
    leaves = [var, *operands_of(known.derivation_of([var]))]
    return not any(isinstance(known.given.get(v), jax.core.Tracer) for v in leaves)


def value_of_constant(known: Knowledge, var: Var) -> np.ndarray:
    eqns = known.derivation_of([var])
    env = Environment({v: known.given[v] for v in (var, *operands_of(eqns)) if v in known.given})
    with jax.core.eval_context():
        env.run(eqns)
        return np.asarray(env[var])


def constant_of(known: Knowledge, var: Var) -> Any:
    """The one value of all of a variable's elements, if that is known while tracing."""
    if known.levels.get(var) is not Level.ARGUMENTS:
        return None
    source, _ = spread_from(known, var)
    is_one = source.aval.size == 1 and is_constant(known, source)
    return value_of_constant(known, source).item() if is_one else None
