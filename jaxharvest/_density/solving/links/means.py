"""Finds weighted means, such as `softmax(w) @ p`.

The weights add up to 1 only within rounding, which hides how far the mean is from 1. That distance
is the same mean of `p - 1`, in which nothing cancels.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...._program import called_jaxpr
from ...digits.arithmetic import RULES
from ...digits.offsets import Offset
from ..knowledge import Knowledge, Var
from .polynomials import adds_up_to_one
from .terms import OffsetOf, Placed, is_open_call, long_axes, operation, placed


def of_mean(known: Knowledge, var: Var, offset_of: OffsetOf) -> Offset | None:
    """The offset of a weighted sum near 1, if its weights are sure to add up to 1."""
    for own in _weighted_sums(Placed(known, var, long_axes(var))):
        if _is_normalised(own.weights, own.summed):
            return (gap := own.gap(offset_of)) and gap.plus(1.0)
    return None


def gap_of_average(known: Knowledge, var: Var, offset_of: OffsetOf) -> Offset | None:
    """The offset of `x - y`, if `var` is `x / y` for a weighted sum and the sum of its weights."""
    x, y = placed(known, var).operands()
    for own in _weighted_sums(x) if x.var.aval.shape == var.aval.shape else ():
        if _is_total(y, own.weights, own.summed):
            return own.gap(offset_of)
    return None


class _WeightedSum(NamedTuple):
    """A sum over the axes with the labels `summed`. The weights are an operand of `products`."""

    total: Placed
    products: Var
    operand: int
    weights: Placed
    summed: set[int]

    def gap(self, offset_of: OffsetOf) -> Offset | None:
        """The offset of the same sum with 1 taken from each term that is weighted."""
        known, i = self.total.known, 1 - self.operand
        offsets = list(map(offset_of, known.producers[self.products].invars))
        if not any(offsets):
            return None
        offsets[i] = (own := offsets[i]) and own.plus(-1.0)
        op = operation(known, self.products, offsets)
        op = op._replace(values=[x - (j == i) for j, x in enumerate(op.values)])
        gap = RULES[op.name](op)
        if self.products is self.total.var:
            return gap
        total = operation(known, self.total.var, [gap])._replace(values=[op.apply(*op.values)])
        return RULES[total.name](total)


def _weighted_sums(x: Placed) -> Iterator[_WeightedSum]:
    """The ways to read `x` as a weighted sum. Summed axes get negative labels."""
    if x.name == "reduce_sum":
        terms, summed = _summand(x)
        if terms.name == "mul" and terms.var is x.eqn.invars[0]:
            for i, weights in enumerate(terms.operands()):
                yield _WeightedSum(x, terms.var, i, weights, summed)
    elif x.name == "dot_general":
        contracted, batch = x.eqn.params["dimension_numbers"]
        free = iter(range(len(batch[0]), x.var.aval.ndim))
        for i, var in enumerate(x.eqn.invars):
            axes = {axis: k for k, axis in enumerate(batch[i])}
            axes |= {
                a: next(free) for a in range(var.aval.ndim) if a not in {*axes, *contracted[i]}
            }
            gone = _labels_to_sum(var, contracted[i])
            labels = {axis: x.by_axis.get(own) for axis, own in axes.items()} | gone
            yield _WeightedSum(x, x.var, i, placed(x.known, var, labels), {*gone.values()})


def _labels_to_sum(var: Var, axes: tuple[int, ...]) -> dict[int, int]:
    return {axis: -1 - k for k, axis in enumerate(sorted({*axes} & {*long_axes(var)}))}


def _summand(total: Placed) -> tuple[Placed, set[int]]:
    """The operand of a `reduce_sum`, and the labels of the axes that it sums."""
    (var,) = total.eqn.invars
    summed, kept = _labels_to_sum(var, total.eqn.params["axes"]), iter(total.labels)
    labels = {axis: summed[axis] if axis in summed else next(kept) for axis in long_axes(var)}
    return placed(total.known, var, labels), {*summed.values()}


def _is_total(total: Placed, terms: Placed, summed: set[int], of_logs: bool = False) -> bool:
    """Whether `total` is the sum of `terms`, or of their exponentials, over the axes `summed`."""
    if total.name != "reduce_sum" or summed & {*total.labels}:
        return False
    own, labels = _summand(total)
    if of_logs:
        if own.name != "exp":
            return False
        (own,) = own.operands()
    return labels == summed and own.is_same(terms)


def _is_normalised(x: Placed, summed: set[int], is_log: bool = False) -> bool:
    """Whether `x`, or its exponential, adds up to 1 over these axes, whatever the arguments."""
    match x.name, is_log:
        case None, _:
            return False
        case "div", False:
            terms, total = x.operands()
            return _is_total(total, terms, summed)
        case "exp", False:
            return _is_normalised(x.operands()[0], summed, is_log=True)
        case "sub", True:
            terms, log = x.operands()
            return log.name == "log" and _is_total(log.operands()[0], terms, summed, of_logs=True)
        case "concatenate" | "stack", False:
            return _has_parts_that_add_up(x, summed)
    if not is_open_call(x.eqn):
        return False
    inner = x.known.part()
    operands = [inner.new(var.aval, x.known.read(var)) for var in x.eqn.invars]
    result = inner.load(called_jaxpr(x.eqn), operands)[x.eqn.outvars.index(x.var)]
    return _is_normalised(placed(inner, result, x.by_axis), summed, is_log)


def _has_parts_that_add_up(x: Placed, summed: set[int]) -> bool:
    """As those of `jnp.stack([g, 1 - g])` do."""
    parts, axis = x.eqn.invars, x.eqn.params["axis" if x.name == "stack" else "dimension"]
    if {x.by_axis.get(axis)} != summed or len(parts) != x.var.aval.shape[axis]:
        return False
    labels = [label for label in x.labels if label not in summed]
    return all(part.aval.size for part in parts) and adds_up_to_one(
        placed(x.known, part, dict(zip(long_axes(part), labels, strict=True))) for part in parts
    )
