"""Inversion: a program becomes a graph, the graph gets a plan, and the plan runs as JAX code."""

from .api import (
    call_and_ldj,
    ildj,
    in_domain,
    inverse,
    inverse_and_ildj,
    inverter,
    is_monotone,
    preimage,
    solution,
)
from .arguments import is_numbers, over_events, per_leaf
from .execution.eager import reusing_loops
from .facts.constants import evaluating
from .facts.precision import epsilon
from .facts.propagation import coarsest
from .graph.graph import is_float
from .graph.masks import Shape
from .lowering.custom import custom_inverse, inverting
from .lowering.effects import belatedly, muted, site_names
from .lowering.rewrites import raises_for_equinox
from .options import InverseKeywords, parse
from .partly import determined_by, partial_inverse
from .planner.refusals import name_of
from .problem import domain_of
from .rules.scalars import UNARY, ScalarInverse
from .solvers.scalar.order import inwards
