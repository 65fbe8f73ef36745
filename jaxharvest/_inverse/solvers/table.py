"""The nonlinear solvers, in the order that the planner tries them: the more exact ones first."""

from ..rules import wraps
from . import (
    bijective,
    branches,
    circular,
    contraction,
    loops,
    monotone,
    piecewise,
    ratio,
    splines,
    sweeps,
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
    contraction,
)
SOLVERS = (
    wraps.retried,
    loops.solver,
    *(module.solver for module in _MODULES),
    sweeps.with_solved_masks,
    bijective.solver,
)
