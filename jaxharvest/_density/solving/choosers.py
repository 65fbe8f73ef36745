"""Finds *choosers*: values that choose among unknown ones, such as the predicate of a `where`."""

from collections.abc import Container
from typing import Any

import numpy as np

from ..draws import draw_of
from .constants import SPREADING, spread_from
from .knowledge import Knowledge, Level, Var

_OF_BITS = {"mul", "add", "sub", "select_n"}
# The operands of each primitive that say which elements of the others it takes.
_CHOOSING = {
    **dict.fromkeys(["select_n", "cond"], slice(1)),
    **dict.fromkeys(["gather", "scatter"], slice(1, 2)),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
}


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


def is_bit(known: Knowledge, var: Var) -> bool:
    return bool(chooser_behind(known, var)[0].aval.dtype == np.bool_)


def draw_behind(known: Knowledge, var: Var) -> Any:
    """The `Draw` that an unknown variable holds, perhaps reshaped or cast, or else None."""
    while (eqn := known.producers[var]).primitive.name in SPREADING:
        var = eqn.invars[0]
    return draw_of(eqn)


def choosers_of(known: Knowledge, eqn: Any, fixed: Container[Var]) -> list[Var]:
    """The operands of an equation that are `fixed`, and say which of the others it takes."""
    name = eqn.primitive.name
    if name == "mul":
        return [var for var in eqn.invars if var in fixed and is_bit(known, var)]
    return [var for var in eqn.invars[_CHOOSING.get(name, slice(0))] if var in fixed]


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
