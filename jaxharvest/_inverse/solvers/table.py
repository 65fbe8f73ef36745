"""The nonlinear solvers, in the order that the planner tries them: the more exact ones first."""

from ..rules import wraps
from . import (
    branches,
    circular,
    loops,
    monotone,
    piecewise,
    ratio,
    splines,
    sweeps,
    systems,
    tied,
    triangular,
)

_MODULES = (
    ratio,
    piecewise,
    splines,
    circular,
    monotone,
    tied,
    sweeps,
    branches,
    triangular,
)
SOLVERS = (
    wraps.retried,
    loops.solver,
    *(module.solver for module in _MODULES),
    systems.contractions,
    sweeps.with_solved_masks,
    systems.bijections,
)
