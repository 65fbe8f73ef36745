"""Solvers for what no single rule undoes. The more exact ones are tried first."""

from . import branches, contraction, monotone, piecewise, ratio, sweeps, triangular

_MODULES = (ratio, piecewise, monotone, sweeps, branches, triangular, contraction)
IN_ORDER = (*(module.solver for module in _MODULES), sweeps.with_solved_masks)
