"""Finds weighted means, such as `softmax(w) @ p`.

The weights add up to 1 only within rounding, which hides how far the mean is from 1. That distance
is the same mean of `p - 1`, in which nothing cancels.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...digits.arithmetic import RULES
from ...digits.offsets import Offset
from ..knowledge import Knowledge, Var
from .terms import OffsetOf, Placed, long_axes, operation, placed
from .weights import is_normalised, is_total


def of_mean(known: Knowledge, var: Var, offset_of: OffsetOf) -> Offset | None:
    """The offset of a weighted sum near 1, if its weights are sure to add up to 1."""
    for own in _weighted_sums(Placed(known, var, long_axes(var))):
        if is_normalised(own.weights, own.summed):
            return (gap := own.gap(offset_of)) and gap.plus(1.0)
    return None


def gap_of_average(known: Knowledge, var: Var, offset_of: OffsetOf) -> Offset | None:
    """The offset of `x - y`, if `var` is `x / y` for a weighted sum and the sum of its weights."""
    x, y = placed(known, var).operands()
    for own in _weighted_sums(x) if x.var.aval.shape == var.aval.shape else ():
        if is_total(y, own.weights, own.summed):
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
    """The ways to read `x` as a weighted sum."""
    if x.name == "dot_general":
        products, (factors, summed) = x, x.contracted()
    elif x.name == "reduce_sum":
        products, summed = x.summand()
        is_whole = products.var.aval.shape == x.eqn.invars[0].aval.shape
        factors = products.operands() if products.name == "mul" and is_whole else []
    else:
        return
    for i, weights in enumerate(factors):
        yield _WeightedSum(x, products.var, i, weights, summed)
