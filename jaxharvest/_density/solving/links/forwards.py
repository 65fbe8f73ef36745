"""Carries offsets forwards, through the equations that lead to a known variable."""

import functools
from typing import Any

from ...digits import tails
from ...digits.arithmetic import RULES, of_ratio
from ...digits.offsets import NOTHING, Offset
from ..knowledge import Knowledge, Var
from ..named import name_of
from . import means, polynomials
from .terms import OffsetOf, is_open_call, is_real, opened, operation, source, value_of

DEPTH = 32  # How many operations may lie between a link and its draw.


def offset_of(known: Knowledge, var: Var, seen: dict[Var, Any] | None = None) -> Offset | None:
    """The offset of a known variable, if a function that saturates leads to it."""
    return _offset_of(known, var, DEPTH, {} if seen is None else seen, DEPTH)


def _offset_of(
    known: Knowledge, var: Var, depth: int, seen: dict[Var, Any], dots: int
) -> Offset | None:
    """It goes back `depth` operations, but through a matrix product only in the first `dots`."""
    if var in seen:
        return seen[var]
    if var in known.offsets:  # The offset does not hold where the value has been replaced.
        value, compute = known.offsets[var]
        return compute().where(known.read(var) == value, NOTHING)
    eqn = source(known, var) if depth and is_real(var) else None
    if eqn is None:
        return None
    name = name_of(eqn)
    if name == "dot_general" and dots <= 0:
        return None
    is_call = name not in tails.MAKES and is_open_call(eqn)
    has_rule = name in RULES and eqn.params.get("fill_value") is None
    # Further back lie the layers of a network, which would cost much and add no digits.
    rest = min(dots - 1, {"exp": 0, "dot_general": 5}.get(name, dots))
    earlier = functools.partial(_offset_of, known, depth=depth - 1, seen=seen, dots=rest)
    offsets = list(map(earlier, eqn.invars if is_call or has_rule else []))
    seen[var] = None
    if is_call:
        inner, operands, result = opened(known, var)
        seen.update(zip(operands, offsets, strict=True))
        seen[var] = _offset_of(inner, result, depth, seen, dots)
    elif any(offsets):
        seen[var] = _by_rule(known, var, name, offsets, earlier)
    elif name in tails.MAKES:
        seen[var] = tails.MAKES[name](value_of(known, eqn.invars[0]))
    return seen[var]


def _by_rule(
    known: Knowledge, var: Var, name: str, offsets: list[Any], earlier: OffsetOf
) -> Offset | None:
    """The offset of an operation's result. Where terms cancel by algebra, it leaves them out."""
    op = operation(known, var, offsets)
    if name in ("add", "sub"):
        total = polynomials.of_sum(known, var, 1 if name == "add" else -1, earlier)
        return total or RULES[name](op)
    if name == "div":
        gap = means.gap_of_average(known, var, earlier)
        return of_ratio(op, gap or polynomials.of_sum(known, var, -1, earlier))
    usual = RULES[name](op)
    if usual and (mean := means.of_mean(known, var, earlier)):
        return mean.where(abs(known.read(var) - 1) < 0.5, usual)
    return usual
