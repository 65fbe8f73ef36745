"""Solvers for what no single rule undoes. The more exact ones are tried first."""

from ..planner.regions import NONLINEAR
from . import branches, contraction, monotone, piecewise, ratio, sweeps, triangular

_IN_ORDER = (ratio, piecewise, monotone, sweeps, branches, triangular, contraction)
NONLINEAR.extend([*(module.solver for module in _IN_ORDER), sweeps.with_solved_masks])
