"""Finds the values that choose among unknown ones, such as the predicate of a `where`."""

from collections.abc import Container
from typing import Any

import jax
import numpy as np

from ..draws import draw_of
from .knowledge import Knowledge, Level, Var, evaluated, operands_of

_SPREADING = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "copy", "stage"}
_OF_BITS = {"mul", "add", "sub", "select_n"}
_INDEXING = {"select_n", "cond", "gather", "dynamic_slice", "dynamic_update_slice", "scatter"}


def spread_from(known: Knowledge, var: Var) -> tuple[Var, list[Any]]:
    """What a variable is a broadcast, a reshape or a cast of, and the equations between."""
    eqns: list[Any] = []
    while var not in known.given and (eqn := known.producers[var]).primitive.name in _SPREADING:
        source, is_cast = eqn.invars[0], eqn.primitive.name == "convert_element_type"
        if is_cast and source.aval.dtype not in (bool, var.aval.dtype):
            break
        var, eqns = source, [eqn, *eqns]
    return var, eqns


def chooser_behind(known: Knowledge, var: Var) -> tuple[Var, list[Any]]:
    """As `spread_from`, but also through arithmetic on one boolean, such as `1.0 - z`."""
    first = source, eqns = spread_from(known, var)
    while source.aval.dtype != np.bool_:
        if (eqn := known.computing(source)) is None or eqn.primitive.name not in _OF_BITS:
            return first
        varying = [v for v in eqn.invars if not _is_number(known, spread_from(known, v)[0])]
        if len(varying) != 1:
            return first
        source, earlier = spread_from(known, varying[0])
        eqns = [*earlier, eqn, *eqns]
    return source, eqns


def _is_number(known: Knowledge, var: Var) -> bool:
    is_given = var in known.given and known.levels.get(var) is Level.ARGUMENTS
    return is_given and not var.aval.shape and var.aval.dtype != np.bool_


def constant_of(known: Knowledge, var: Var) -> Any:
    """The one value of all of a variable's elements, if that is known while tracing."""
    if known.levels.get(var) is not Level.ARGUMENTS:
        return None
    source, _ = spread_from(known, var)
    is_one = source.aval.size == 1 and is_constant(known, source)
    return value_of_constant(known, source).item() if is_one else None


def value_of_constant(known: Knowledge, var: Var) -> np.ndarray:
    eqns = known.derivation_of([var])
    values = {v: known.given[v] for v in (var, *operands_of(eqns)) if v in known.given}
    with jax.core.eval_context():
        for eqn in eqns:
            values.update(
                zip(eqn.outvars, evaluated(eqn, *map(values.get, eqn.invars)), strict=True)
            )
        return np.asarray(values[var])


def is_bit(known: Knowledge, var: Var) -> bool:
    return bool(chooser_behind(known, var)[0].aval.dtype == np.bool_)


def draw_behind(known: Knowledge, var: Var) -> Any:
    """The `Draw` that an unknown variable holds, perhaps reshaped or cast, or else None."""
    while (eqn := known.producers[var]).primitive.name in _SPREADING:
        var = eqn.invars[0]
    return draw_of(eqn)


def choosers_of(known: Knowledge, eqn: Any, fixed: Container[Var]) -> list[Var]:
    """The operands of an equation that are `fixed`, and say which of the others it takes."""
    name = eqn.primitive.name
    if name == "mul":
        return [var for var in eqn.invars if var in fixed and is_bit(known, var)]
    if name not in _INDEXING:
        return []
    places = {"gather": slice(1, 2), "scatter": slice(1, 2), "dynamic_slice": slice(1, None)}
    places["dynamic_update_slice"] = slice(2, None)
    return [var for var in eqn.invars[places.get(name, slice(1))] if var in fixed]


def count_of_choices(eqn: Any, var: Var) -> int | None:
    """How many values a chooser may have, if it acts as if it were clipped to them."""
    name, shape = eqn.primitive.name, eqn.invars[0].aval.shape
    if name in ("mul", "select_n", "cond"):
        return len(eqn.params["branches"]) if name == "cond" else max(len(eqn.invars) - 1, 2)
    if name == "dynamic_slice":
        axis = eqn.invars.index(var) - 1
    elif name == "gather" and len(axes := eqn.params["dimension_numbers"].start_index_map) == 1:
        axis = axes[0]
    else:
        return None
    return shape[axis] - eqn.params["slice_sizes"][axis] + 1


def is_constant(known: Knowledge, var: Var) -> bool:
    if known.levels[var] is not Level.ARGUMENTS:
        return False
    leaves = [var, *operands_of(known.derivation_of([var]))]
    return not any(isinstance(known.given.get(v), jax.core.Tracer) for v in leaves)
