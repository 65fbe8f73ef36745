"""Computes the `Offset` of a known variable, for a draw's parameter, a location or a scale.

`sigmoid(20.0)` is 1 in floats, so a Bernoulli draw with that probability would give a failure no
mass. But the distance from 1 can be computed from the 20. A *link* is such a saturating function.
"""

from .forwards import offset_of
from .parameters import linked, read_closely, result_at, takes_offset, tamed, with_offset

__all__ = [
    "linked",
    "offset_of",
    "read_closely",
    "result_at",
    "takes_offset",
    "tamed",
    "with_offset",
]
