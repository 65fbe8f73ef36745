"""The nonlinear solvers, in the order that the planner tries them: the more exact ones first."""

from . import branches, contraction, monotone, piecewise, ratio, sweeps, triangular

_MODULES = (ratio, piecewise, monotone, sweeps, branches, triangular, contraction)
SOLVERS = (*(module.solver for module in _MODULES), sweeps.with_solved_masks)
