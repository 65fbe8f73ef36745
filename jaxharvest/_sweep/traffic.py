"""A rough cost of a program, as the bytes that could be moved in the time that it takes."""

import math
from typing import Any

from jax import lax

from .. import _jax
from .._jax import Jaxpr
from .._program import Scan, higher_order, inner_jaxprs
from .variation import size_of

_PRODUCTS_PER_BYTE = 8  # About what a processor multiplies while it moves one byte.
_READS_A_PART = (lax.slice_p, lax.dynamic_slice_p, lax.gather_p)


def traffic(jaxpr: Jaxpr) -> float:
    """It is infinite if a part is unknown, so that no work is taken to be cheaper than it is."""
    return sum(map(_equation, _jax.parts(jaxpr)[0].eqns))


def _equation(eqn: Any) -> float:
    name = eqn.primitive.name
    if isinstance(higher_order(eqn.primitive), Scan):
        return eqn.params["length"] and eqn.params["length"] * traffic(eqn.params["jaxpr"])
    if name.startswith(("dynamic_update_slice", "scatter")):  # In place.
        return 2 * size_of(eqn.invars[1:])
    if name == "while" or name.endswith(("callback", "call", "conv_general_dilated")):
        return math.inf
    if eqn.primitive in _READS_A_PART:
        return 2 * size_of(eqn.outvars)
    moved: float = size_of([*eqn.invars, *eqn.outvars])
    if eqn.primitive is lax.dot_general_p:
        moved += depth_of(eqn) * eqn.outvars[0].aval.size / _PRODUCTS_PER_BYTE
    return moved + sum(map(traffic, inner_jaxprs(eqn)))


def depth_of(product: Any) -> int:
    """How many terms a `dot_general` sums for each element of its result."""
    (summed, _), _ = product.params["dimension_numbers"]
    return math.prod(product.invars[0].aval.shape[axis] for axis in summed)
