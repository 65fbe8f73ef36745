"""Proves that weights add up to 1 whatever the arguments are, from how they are computed."""

import itertools
from typing import Any

from ...moves import PICKS
from .polynomials import adds_up_to_one
from .terms import Placed, is_open_call, long_axes, opened, placed

_SUMMED = -(2**31)


def is_normalised(x: Placed, summed: set[int], is_log: bool = False, depth: int = 16) -> bool:
    """Whether `x`, or its exponential, adds up to 1 over the axes with these labels."""
    if not (depth and summed and x.name and summed <= {*x.labels}):
        return False
    match x.name, is_log:
        case "div", False:
            terms, total = x.operands()
            return is_total(total, terms, summed)
        case "exp", False:
            return is_normalised(x.operands()[0], summed, True, depth - 1)
        case "sub", True:
            terms, log = x.operands()
            return log.name == "log" and is_total(log.operands()[0], terms, summed, of_logs=True)
        case "concatenate" | "stack", False:
            return _has_parts_that_add_up(x, summed)
        case "mul", False:
            return _is_joint(x.operands(), summed, depth - 1)
        case "dot_general", False:
            factors, contracted = x.contracted()
            return _is_joint(factors, summed | contracted, depth - 1)
    if x.name in PICKS:
        axes = _axes_before(x.eqn, {axis for axis, label in x.by_axis.items() if label in summed})
        return is_normalised(placed(x.known, x.eqn.invars[0]), axes, is_log, depth - 1)
    if not is_open_call(x.eqn):
        return False
    inner, _, result = opened(x.known, x.var)
    return is_normalised(placed(inner, result, x.by_axis), summed, is_log, depth - 1)


def is_total(total: Placed, terms: Placed, summed: set[int], of_logs: bool = False) -> bool:
    """Whether `total` is the sum of `terms`, or of their exponentials, over the axes `summed`."""
    if total.name != "reduce_sum" or summed & {*total.labels}:
        return False
    own, inner = total.summand()
    if of_logs:
        if own.name != "exp":
            return False
        (own,) = own.operands()
    # Each side has its own labels for the summed axes.
    ours, theirs = (
        x._replace(labels=tuple(_SUMMED if label in gone else label for label in x.labels))
        for x, gone in ((own, inner), (terms, summed))
    )
    return inner <= {*own.labels} and summed <= {*terms.labels} and ours.is_same(theirs)


def _is_joint(factors: list[Placed], summed: set[int], depth: int) -> bool:
    """Whether one factor is a distribution, and the other a distribution given its outcome."""
    splits = ((a, summed & {*a.labels}, b) for a, b in itertools.permutations(factors))
    return any(
        is_normalised(a, own, False, depth) and is_normalised(b, summed - own, False, depth)
        for a, own, b in splits
        if own != summed
    )


def _has_parts_that_add_up(x: Placed, summed: set[int]) -> bool:
    """As those of `jnp.stack([g, 1 - g])` do."""
    parts, axis = x.eqn.invars, x.eqn.params["axis" if x.name == "stack" else "dimension"]
    is_one_each = all(part.aval.size * x.var.aval.shape[axis] == x.var.aval.size for part in parts)
    if {x.by_axis.get(axis)} != summed or not (is_one_each and x.var.aval.size):
        return False
    labels = [label for label in x.labels if label not in summed]
    own = [placed(x.known, v, dict(zip(long_axes(v), labels, strict=True))) for v in parts]
    return adds_up_to_one(own)


def _axes_before(eqn: Any, axes: set[int]) -> set[int]:
    """The operand's axes whose elements a move puts on these axes. Empty if it leaves some out."""
    (operand, *_), (result,), params = eqn.invars, eqn.outvars, eqn.params
    before, after = operand.aval.shape, result.aval.shape
    match eqn.primitive.name:
        case "reshape":
            return {*long_axes(operand)} if axes == {*long_axes(result)} else set()
        case "transpose":
            sources = dict(enumerate(params["permutation"]))
        case "slice" | "dynamic_slice" | "rev":
            sources = {axis: axis for axis in axes}
        case "gather" if params["fill_value"] is None:
            numbers = params["dimension_numbers"]
            gone = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
            kept = sorted({*range(len(before))} - gone)
            sources = dict(zip(numbers.offset_dims, kept, strict=True))
        case _:
            sources = {}
    is_whole = all(axis in sources and before[sources[axis]] == after[axis] for axis in axes)
    return {sources[axis] for axis in axes} if is_whole else set()
