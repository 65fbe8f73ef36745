"""The nonlinear solvers, in the order that the planner tries them: the more exact ones first."""

from ..rules import wraps
from .autoregressive import loops, sweeps, triangular
from .scalar import monotone, piecewise, ratio
from .splines import circular, walk
from .systems import branches, numerical, tied

SOLVERS = (
    wraps.retried,
    loops.solver,
    ratio.solver,
    piecewise.solver,
    walk.solver,
    circular.solver,
    monotone.solver,
    tied.solver,
    sweeps.solver,
    branches.solver,
    triangular.solver,
    numerical.contractions,
    sweeps.with_solved_masks,
    numerical.bijections,
)
