"""Inversion: a program becomes a graph, the graph gets a plan, and the plan runs as JAX code."""

from .api import call_and_ldj, ildj, inverse, inverse_and_ildj, inverter
from .eager import reusing_loops
from .facts.domain import Domain
from .graph.arguments import is_float, is_numbers
from .graph.masks import Shape
from .lowering.custom import custom_inverse, inverting
from .options import OptionsDict, parse
from .planner.refusals import name_of
