"""The nonlinear solvers, in the order that the planner tries them: the more exact ones first."""

from . import bijective, branches, contraction, monotone, piecewise, ratio, sweeps, tied, triangular

_MODULES = (ratio, piecewise, monotone, tied, sweeps, branches, triangular, contraction)
SOLVERS = (*(module.solver for module in _MODULES), sweeps.with_solved_masks, bijective.solver)
