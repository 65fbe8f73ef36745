"""Solvers for what no single rule undoes. The more exact ones are tried first."""

from ..regions import REGION_SOLVERS
from . import branches, contraction, monotone, piecewise, ratio, sweeps, triangular

_IN_ORDER = (ratio, piecewise, monotone, sweeps, branches, triangular, contraction)
REGION_SOLVERS.extend(module.solver for module in _IN_ORDER)
